import pytest

import purerl
from tests.tasks import Cue


@pytest.mark.parametrize("file", ["metadata.json", "main_data.hdf5"])
@pytest.mark.parametrize("damage", ["cut short", "missing"])
def test_a_damaged_dataset_is_told_with_minaris_reason(train, tmp_path, file, damage):
    purerl.record(train("a2c", Cue, total_steps=1).dir, "me/x-v0", episodes=2)
    path = tmp_path / "datasets/me/x-v0/data" / file
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(purerl.PurerlError, match=r"cannot read the dataset me/x-v0 .*Error: \S"):
        train("a2c", Cue, cloning={"demos": "me/x-v0"})
    with pytest.raises(purerl.PurerlError, match=r"no local Minari dataset me/y-v0\. Did you mean"):
        train("a2c", Cue, cloning={"demos": "me/y-v0"})
