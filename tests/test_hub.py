import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError

from lockstep.system.hub import find_model


@pytest.mark.parametrize(("has_config", "expected"), [(True, "1" * 40), (False, "v2")])
def test_the_files_are_of_the_commit_that_the_config_came_from(has_config, expected, monkeypatch, tmp_path):
    def one_file(name, file, revision):
        if not has_config:
            raise EntryNotFoundError(file)
        return tmp_path / {"v2": "1" * 40}[revision] / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", one_file)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, revision, **_: tmp_path / revision)
    assert find_model("some/model", "v2", with_weights=False) == tmp_path / expected
