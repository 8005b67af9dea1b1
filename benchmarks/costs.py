"""What each feature costs beside plain PPO: in time, and in the arithmetic of its extra networks.

python benchmarks/costs.py
"""

from inside import flops, population, programs_of
from timing import demonstrations, time_training, warm_up

GAME = "env.id=classic/tictactoe-v3 net.image_layout=flat total_steps=20480"
FEATURES = {
    "plain PPO": "",
    "curiosity": "++rewards.curiosity.strength=0.02",
    "RND": "++rewards.rnd.strength=0.02",
    "GAIL": "++rewards.gail.demos={demos}",
    "cloning": "cloning.demos={demos}",
}


def flops_per_iteration(overrides):
    with population(f"{overrides} compile=false") as run:
        run.start()
        return sum(map(flops, programs_of(run)))


def speed(overrides):
    warm_up(overrides)
    return time_training(overrides).steps_per_second


def main():
    with demonstrations() as demos:
        print("| Feature | Steps a second | Time | Arithmetic |\n|---|---|---|---|")
        plain = None
        for name, template in FEATURES.items():
            overrides = template.format(demos=demos)
            own = speed(f"total_steps=2e5 {overrides}"), flops_per_iteration(overrides)
            plain = plain or own
            print(
                f"| {name} | {own[0]:,.0f} | {plain[0] / own[0]:.2f} | {own[1] / plain[1]:.2f} |",
                flush=True,
            )
    # Self-play counts only the learner's moves, so each of its steps is two moves of the game.
    shared, league = speed(GAME), 2 * speed(f"{GAME} +self_play=default")
    print(f"| tic-tac-toe, one shared policy | {shared:,.0f} moves | 1.00 | |")
    print(f"| tic-tac-toe, self-play | {league:,.0f} moves | {shared / league:.2f} | |")


if __name__ == "__main__":
    main()
