import pytest

from astroinfer.errors import InputError
from astroinfer.files import find_unused_path, write_atomically


def test_failed_write_preserves_old_file_and_removes_temporary_file(tmp_path):
    path = tmp_path / "run.nc"
    path.write_text("old")
    with pytest.raises(InputError, match="No space"), write_atomically(path, force=True) as temporary_path:
        temporary_path.write_text("half")
        raise OSError(28, "No space left on device")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("run.nc", "old")]
    assert find_unused_path(path).name == "run-2.nc"


def test_concurrently_created_file_is_not_replaced(tmp_path):
    path = tmp_path / "run.nc"
    with pytest.raises(InputError, match="--force"), write_atomically(path) as temporary_path:
        temporary_path.write_text("ours")
        path.write_text("theirs")
    assert path.read_text() == "theirs"
