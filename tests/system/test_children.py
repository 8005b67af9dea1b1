import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from purerl.core.paths import pinned
from purerl.system.processes import SharedMemory, ask_fork, start
from purerl.system.sending import SendError
from tests.helpers import wait_until
from tests.wandb_files import read_offline_run

both_ways = pytest.mark.parametrize("fresh", [False, True])


def run_script(code):
    Path("script.py").write_text(code)
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@both_ways
def test_a_child_talks_both_ways_shares_memory_and_ignores_ctrl_c(fresh):
    def work(pipe, memory, code):
        os.kill(os.getpid(), signal.SIGINT)
        memory.buffer[1] = memory.buffer[0] + pipe.recv()
        pipe.send("torch" in sys.modules or "gymnasium" in sys.modules)
        sys.exit(code)

    memory = SharedMemory(2)
    child = start(work, memory, 7, fresh=fresh)
    memory.buffer[0] = 40
    assert (child.is_alive(), child.exit_code) == (True, None)
    child.pipe.send(2)
    assert child.pipe.recv() is not fresh
    assert (child.wait(), child.is_alive(), memory.buffer[1]) == (7, False, 42)
    with pytest.raises(EOFError):
        child.pipe.recv()


@both_ways
def test_terminate_asks_and_stop_kills_the_descendants_too(fresh):
    def work(pipe):
        pipe.send(subprocess.Popen(["sleep", "60"], start_new_session=True).pid)
        time.sleep(60)

    asked = start(lambda pipe: time.sleep(60), fresh=fresh)
    killed = start(work, fresh=fresh)
    grandchild = killed.pipe.recv()
    asked.terminate()
    killed.stop()
    assert (asked.wait(), killed.exit_code) == (-signal.SIGTERM, -signal.SIGKILL)
    wait_until(lambda: has_ended(grandchild), 10)


@both_ways
@pytest.mark.parametrize("linger", [0, 1])
def test_a_child_dies_with_its_parent_or_soon_after(fresh, linger):
    pid = run_script(f"""
import os, pathlib, time
from purerl.system.processes import start

def work(pipe):
    pipe.send(os.getpid())
    pipe.poll(None)
    time.sleep(0.5)
    pathlib.Path("tidied").touch()
    time.sleep(600)

child = start(work, fresh={fresh}, linger={linger * 2})
print(child.pipe.recv(), flush=True)
os._exit(0)
""")
    wait_until(lambda: has_ended(int(pid)), 10)
    assert Path("tidied").exists() == bool(linger)


def test_a_fresh_child_finds_modules_in_the_working_folder_after_a_chdir(tmp_path):
    Path("mine.py").write_text("ANSWER = 42")
    Path("elsewhere").mkdir()
    with pinned(tmp_path):
        os.chdir("elsewhere")
        child = start(lambda pipe: pipe.send(__import__("mine").ANSWER), fresh=True)
    assert (child.pipe.recv(), child.wait()) == (42, 0)


def test_work_that_cannot_be_sent_starts_nothing():
    before = psutil.Process().children()
    with pytest.raises(SendError, match="cannot pickle 'generator'"):
        start(print, (n for n in "ab"), fresh=True)
    assert psutil.Process().children() == before


def test_a_fork_answers_or_fails_in_silence(capfd):
    assert ask_fork(os.getppid) == os.getpid()
    assert ask_fork(lambda: 1 / 0) is None
    assert capfd.readouterr() == ("", "")


def test_training_workers_wandb_and_a_sweep_need_no_fork():
    out = run_script("""
import os
del os.fork
import gymnasium, purerl
from gymnasium.envs.classic_control import CartPoleEnv

class Pole(CartPoleEnv):
    pass

print("begun", flush=True)
gymnasium.register("Pole-v0", "__main__:Pole")
small = dict(algo="a2c", total_steps=200, eval={"episodes": 0}, env={"id": "Pole-v0", "workers": 2})
run = purerl.train(**small, wandb={"mode": "offline"}, run_dir="run")
runs = purerl.train_many([{"seed": 0}, {"seed": 1}], **small, compile=False, run_dir="sweep")
print(*(each.summary["status"] for each in [run, *runs]))
""")
    assert out == "begun\nfinished finished finished\n"
    assert read_offline_run(Path("run").absolute()).exit_code == 0
