import json
import sys
from types import SimpleNamespace

import pytest

from cspbench import cli
from cspbench.testing import TOY, toy_model
from cspbench.testing.toy import OPTIONS


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `cspbench ...` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["cspbench", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return SimpleNamespace(status=stop.value.code, **capsys.readouterr()._asdict())

    return call


@pytest.fixture
def toy_flags(toy, tmp_path):
    """The flags of a toy run, with the toy stream written out as a user's folder."""
    folder = tmp_path / "toy"
    for number, task in enumerate(TOY.load()):
        (folder / f"task_{number}").mkdir(parents=True)
        for split in ("train", "dev", "test"):
            lines = []
            for row in getattr(task, split):
                name = row.database.id
                file = folder / "database" / name / f"{name}.sqlite"
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(row.database.path.read_bytes())
                lines.append(json.dumps({"db_id": name, "question": row.text, "query": row.sql}))
            (folder / f"task_{number}" / f"{split}.jsonl").write_text("\n".join(lines))
    options = [f"--set={key}={value}" for key, value in OPTIONS.items()]
    return [
        "--stream",
        str(folder),
        "--recipe=quick",
        f"--model={toy_model()}",
        "--device=cpu",
        *options,
    ]
