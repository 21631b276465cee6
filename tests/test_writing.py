"""What every write promises, seen through `save`, checkpoints and the command line."""

import errno
import json
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import xarray

import pyro_mcd as mcd
from pyro_mcd import cli
from pyro_mcd._utils.writing import replace_together, replacing

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs modes, links and signals")
FIT = "--target=y --likelihood=gaussian --hidden=4 --steps=5 --drop-rate=0.1 --lengthscale=1"
COMPARE = f"{FIT} --splits=2 --jobs=1"


@pytest.fixture(scope="module")
def rows(line):
    x, y = line(30)
    return pd.DataFrame(x, columns=["a", "b", "温度"]).assign(y=y)


@pytest.fixture(scope="module")
def posterior(quick_fit, rows):
    return quick_fit(rows, "y", steps=2)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch, rows, posterior):
    monkeypatch.chdir(tmp_path)
    rows.to_csv("data.csv", index=False)
    posterior.save("model")


@pytest.fixture
def run(monkeypatch):
    def run(command):
        monkeypatch.setattr(sys, "argv", ["pyro-mcd", *command.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code

    return run


@pytest.fixture
def no_work(monkeypatch):
    for name in ("fit", "compare", "load"):
        monkeypatch.setattr(mcd, name, lambda *_, **__: pytest.fail("the work began"))


def everything():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, check=False)


@pytest.mark.parametrize(
    "link", [os.link, lambda old, new: Path(new).symlink_to(Path(old).resolve())]
)
@pytest.mark.parametrize(
    ("command", "needed", "alias"),
    [
        (f"fit data.csv {FIT} --out=alias", "data.csv", "alias"),
        (f"fit data.csv {FIT} --out=new --checkpoint=alias", "data.csv", "alias"),
        (f"fit data.csv {FIT} --out=model --checkpoint=alias", "model", "alias"),
        ("predict model data.csv --out=alias", "data.csv", "alias"),
        ("predict model data.csv --out=alias", "model", "alias"),
        (f"compare comparison.csv {COMPARE} --out=.", "data.csv", "comparison.csv"),
        (f"compare data.csv {COMPARE} --out=. --away=a", "data.csv", "away.csv"),
        (f"compare data.csv {COMPARE} --out=.", "data.csv", "dropout.nc"),
    ],
)
@pytest.mark.usefixtures("no_work")
def test_no_command_writes_over_a_file_that_it_needs(run, link, command, needed, alias):
    link(needed, alias)
    before = everything()
    assert "would overwrite" in run(command)
    assert everything() == before


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"fit data.csv {FIT} --out=new --checkpoint=./new", "would overwrite new"),
        (f"fit data.csv {FIT} --out=new --checkpoint=new/state", "new is to be a file"),
        (f"fit data.csv {FIT} --out=verdict.txt", "verdict.txt is read-only"),
        (f"fit data.csv {FIT} --out=model/new", "'model/new'"),
        (f"fit data.csv {FIT} --out={'long' * 100}", "name too long"),
        (f"compare data.csv {COMPARE} --out=.", "verdict.txt is read-only"),
        (f"compare data.csv {COMPARE} --out=model", "'model/report.html'"),
        ("predict model data.csv --out=pipe", "pipe is a device or a pipe"),
        ("predict model data.csv --out=.", "is a folder"),
        (f"compare absent.csv {COMPARE} --out=new/folder", "absent.csv"),
    ],
)
@pytest.mark.usefixtures("no_work")
def test_a_target_that_cannot_be_written_is_found_first(run, command, cause):
    Path("verdict.txt").touch(0o444)
    os.mkfifo("pipe")
    before = everything()
    assert cause in run(command)
    assert everything() == before


@pytest.fixture
def hold(monkeypatch):
    """Opens a file as on Windows, where it can then be neither moved nor replaced."""
    held = set()

    def refusing(move):
        def checked(source, target):
            if held & {Path(source).resolve(), Path(target).resolve()}:
                raise PermissionError(errno.EACCES, "it is being used by another process")
            move(source, target)

        return checked

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    return lambda name: held.add(Path(name).resolve())


@pytest.mark.parametrize(
    "command",
    [
        f"fit data.csv {FIT} --out=verdict.txt",
        "predict model data.csv --out=verdict.txt",
        f"compare data.csv {COMPARE} --out=.",
    ],
)
@pytest.mark.usefixtures("no_work")
def test_a_file_that_is_open_elsewhere_is_found_first(run, hold, command):
    Path("verdict.txt").touch()
    hold("verdict.txt")
    before = everything()
    assert "verdict.txt is open in a program" in run(command)
    assert everything() == before


@pytest.mark.parametrize("together", [False, True])
def test_a_file_that_was_opened_during_the_work_loses_nothing(posterior, hold, together):
    hold("model")
    before = everything()
    files = {Path("data.csv"): b"new", Path("model"): before["model"]}
    with pytest.raises(PermissionError, match="model is open in a program") as refusal:
        replace_together(files) if together else posterior.save("model")
    folder = Path(str(refusal.value).partition(" are in ")[2])
    assert mcd.load(folder / "model").columns == posterior.columns
    assert len(list(folder.iterdir())) == 1 + together
    assert before.items() <= everything().items()


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_file_keeps_its_mode_and_its_link(run, posterior, mode):
    Path("kept").touch()
    Path("kept").chmod(mode)
    Path("link").symlink_to("kept")
    with replacing("link") as draft:
        assert stat.S_IMODE(draft.stat().st_mode) == mode
    assert run("predict model data.csv --out=link") == 0
    posterior.save("link")
    assert Path("link").is_symlink()
    assert stat.S_IMODE(Path("kept").stat().st_mode) == mode
    assert mcd.load("kept").columns == posterior.columns


def test_writers_of_one_file_leave_each_others_drafts_alone():
    def write(letter):
        for _ in range(20):
            with replacing("new/file") as draft:
                draft.write_text(letter * 1000)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, "abcd"))
    assert Path("new/file").read_text() in [letter * 1000 for letter in "abcd"]
    assert set(everything()) == {"data.csv", "model", "new", "new/file"}


@pytest.mark.parametrize("fault", [OSError(errno.EIO, "I/O error"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", ["write_bytes", "rename", "replace"])
def test_files_change_together_wherever_a_fault_comes(monkeypatch, fault, step):
    Path("stale").write_text("old")
    before, real = everything(), getattr(Path, step)
    files = {Path(name): b"new" for name in ("model", "added", "data.csv")}
    for failing in range(3):
        counter = iter(range(100))

        def faulty(*arguments, counter=counter, failing=failing):
            if next(counter) == failing:
                raise fault
            return real(*arguments)

        monkeypatch.setattr(Path, step, faulty)
        with pytest.raises(type(fault)):
            replace_together(files, [Path("stale")])
        assert everything() == before


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Glyph")
def test_a_folder_loses_the_earlier_results_and_nothing_else(run):
    assert run(f"compare data.csv {COMPARE} --out=. --away=a") == 0
    assert xarray.load_dataset("dropout.nc", group="observed_data")["y"].size == 30
    for name in ("mine.nc", "dropout-mine.png", "mean-field-pit.png"):
        Path(name).write_text("mine")
    assert run(f"compare data.csv {COMPARE} --out=. --guides=dropout") == 0
    found = everything()
    assert run(f"compare data.csv {COMPARE} --out=fresh --guides=dropout") == 0
    others = found.keys() - {path.name for path in Path("fresh").iterdir()}
    assert others == {"data.csv", "model", "mine.nc", "dropout-mine.png", "mean-field-pit.png"}


@pytest.mark.slow
def test_a_narrow_console_gets_its_results_and_a_full_disk_leaves_them_whole():
    arguments = f"compare data.csv {COMPARE} --out=out --guides=dropout --away=温度".split()
    main = "from pyro_mcd.cli import main; main()"
    assert python(main, *arguments, PYTHONIOENCODING="cp1252").returncode == 0
    assert "温度" in Path("out/report.html").read_text(encoding="utf-8")
    before = everything()
    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (30_000, 30_000))"
    failed = python(f"{limit}; {main}", *arguments, "--away=a")
    assert failed.returncode == 1
    assert failed.stderr.decode().splitlines()[-1].endswith("cannot write: 'out/dropout.nc'")
    assert b"Traceback" not in failed.stderr
    assert not failed.stdout
    assert everything() == before


@pytest.mark.slow
def test_a_killed_fit_leaves_no_litter_once_it_resumes(run):
    command = f"fit data.csv {FIT} --out=model --checkpoint=state"
    kill = "import os; from pyro_mcd.cli import main; os.fsync = lambda _: os.kill(os.getpid(), 9)"
    assert python(f"{kill}; main()", *command.split()).returncode == -9
    assert len(list(Path().glob(".*.partial"))) == 1
    assert run(command) == 0
    assert set(everything()) == {"data.csv", "model", "state"}


FIT_AND_LIST_CODE = """
import json, sys, numpy as np, pyro_mcd as mcd
x = np.random.default_rng(0).normal(size=(300, 3))
for width, size in json.loads(sys.argv[1]):
    fixed = dict(drop_rate=0.1, lengthscale=1.0, ensemble=1, steps=3, likelihood="gaussian")
    fit = mcd.fit(x, x[:, 0], guide="dropout", hidden=width, batch_size=size, compile=True, **fixed)
    assert fit.records[0].mode == "compiled"
print(open("/proc/self/maps").read())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's maps")
def test_compiled_code_is_kept_and_loaded_only_where_others_cannot_write(tmp_path):
    def loaded(*shapes, **folders):
        result = python(
            FIT_AND_LIST_CODE, json.dumps(shapes), XDG_CACHE_HOME=str(ours.parent), **folders
        )
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout.decode()

    # In the working folder itself, Python would take the cache for the package.
    ours, shared = tmp_path / "cache/pyro_mcd", tmp_path / "shared"
    shared.mkdir()
    shared.chmod(0o777)
    code = loaded(((4,), 8), ((300, 300), 256), TORCHINDUCTOR_CACHE_DIR=str(shared))
    assert f"{ours}/inductor/" in code
    assert str(shared) not in code
    assert f"{ours}/kernels-" in loaded(((4,), 8))
    ours.chmod(0o777)
    assert str(ours) not in loaded(((4,), 8))
