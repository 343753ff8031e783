"""Real, fresh processes: launching, guarding files, failing clearly, and leaving nothing behind."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
from audit.launchers import SCRIPTS, launched, torchrun

import trainmem as tm
from trainmem import privacy

PYTHON = shlex.quote(sys.executable)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def audit_code(code, **options):
    command = [sys.executable, "-c", code, "{dir}"]
    return tm.audit_resume(command, command, **options)


def command_line(train, *options):
    words = ["audit", "--train", train, "--resume", f"{train} --resume", *options]
    return [sys.executable, "-m", "trainmem", *words]


@pytest.mark.parametrize(
    "code",
    [
        "open('kept/a', 'w')",
        "open('kept/a', 'r+')",
        "open('link', 'w')",
        "os.remove('kept/a')",
        "os.remove('a', dir_fd=os.open('kept', os.O_RDONLY))",
        "os.rename('kept/a', sys.argv[1] + '/a')",
        "os.rename('kept', 'other')",
        "os.truncate('kept/a', 0)",
        "open('kept/a', 'a').truncate(0)",
        "os.ftruncate(os.open('kept/a', os.O_WRONLY | os.O_APPEND), 0)",
        "os.open('kept/a', os.O_RDONLY | os.O_TRUNC)",
        "os.chmod('link', 0)",
        "os.chown('kept/a', os.getuid(), os.getgid())",
        "os.rmdir('kept/empty')",
        "os.replace(tempfile.mkstemp(dir=sys.argv[1])[1], 'kept/a')",
        "shutil.rmtree('kept', ignore_errors=True)",
        "shutil.copy(sys.executable, 'kept/a')",
        "subprocess.run([sys.executable, '-c', 'open(\"kept/a\", \"w\")'])",
    ],
)
def test_the_script_is_stopped_before_it_destroys_a_file(tmp_path, code):
    (tmp_path / "kept/empty").mkdir(parents=True)
    (tmp_path / "kept/a").write_text("precious")
    (tmp_path / "link").symlink_to("kept/a")
    with pytest.raises(tm.InputError, match=f"stopped before it could .* {tmp_path}/kept"):
        audit_code(f"import os, shutil, subprocess, sys, tempfile; {code}")
    assert (tmp_path / "kept/a").read_text() == "precious"


def test_the_script_may_handle_files_of_its_own(tmp_path):
    (tmp_path / "cache.lock").touch()
    code = (
        "import os; os.fchmod(os.open('cache.lock', os.O_RDWR | os.O_TRUNC), 0o644);"
        "import os, tempfile; open('new', 'w').write('x'); open('new', 'w'); os.remove('new');"
        "open(os.devnull, 'w'); tempfile.TemporaryDirectory().cleanup()"
    )
    with pytest.raises(tm.InputError, match="without stepping"):
        audit_code(code)


def test_a_failure_shows_the_end_of_the_output():
    with pytest.raises(tm.InputError, match=r"(?s)exit status 1.*\| ZeroDivisionError"):
        audit_code("1 / 0")


def test_a_full_scratch_disk_is_a_prompt_error(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(tm.InputError, match=r"is full.*--scratch"):
        audit_code("import time; time.sleep(300)", timeout=20)


def test_settings_are_passed_and_wandb_is_off():
    code = 'import os; print(os.environ["SIZE"], os.environ["WANDB_MODE"])'
    command = f"SIZE='a b' {PYTHON} -c '{code}'"
    with pytest.raises(tm.InputError, match=r"\| a b disabled"):
        tm.audit_resume(command, command)


def alive(pid):
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return False
        except psutil.NoSuchProcess:
            return False
        time.sleep(0.05)
    return True


def test_a_hang_is_ended_with_its_detached_children(tmp_path):
    code = (
        "import subprocess, time;"
        "child = subprocess.Popen(['sleep', '300'], start_new_session=True);"
        "open('pid', 'w').write(str(child.pid)); print('waiting'); time.sleep(300)"
    )
    with pytest.raises(tm.InputError, match=r"(?s)no update for 3 s.*waiting"):
        audit_code(code, timeout=3)
    assert not alive(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGHUP])
def test_the_script_dies_with_a_killed_audit(tmp_path, ending):
    code = (
        "import os, time; open('p', 'w').write(str(os.getpid()));"
        "os.rename('p', 'pid'); time.sleep(300)"
    )
    process = subprocess.Popen(
        command_line(shlex.join([sys.executable, "-c", code])),
        env={**os.environ, "TMPDIR": str(tmp_path)},
    )
    while not (tmp_path / "pid").exists():
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(ending)
    process.wait()
    assert ending == signal.SIGKILL or not list(tmp_path.glob("trainmem-*"))
    assert not alive(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        ("", {}, "empty"),
        ("python 'a", {}, "cannot be split"),
        ("cd x && python a.py", {}, "without a shell"),
        ("no-such-program-here", {}, "cannot start"),
        ("true", {"allow": "noise;rng"}, "Cannot allow 'noise;rng'"),
        ("true", {"signal": "KILL"}, "Unknown signal"),
        ("true", {"scratch": "nowhere"}, "does not exist"),
        ("true", {"impact": True, "repair": False}, "cannot go with"),
        ("true {checkpoint}", {}, "belongs in the resume"),
        (None, {}, "--train"),
        ("true", {"steps": 0}, "steps"),
        ("true", {"cwd": "nowhere"}, "does not exist"),
        ("true", {"start_from": "nowhere"}, "no checkpoint at"),
    ],
)
def test_bad_input(train, options, message):
    with pytest.raises(tm.InputError, match=message):
        tm.audit_resume(train, "true", **options)


@pytest.mark.slow
def test_the_command_through_a_shell_wrapper_and_a_module(tmp_path):
    (tmp_path / "go.sh").write_text(f'{PYTHON} -m trainer_class "$@"\n')
    train = f"PYTHONPATH={shlex.quote(str(SCRIPTS))} sh go.sh --out {{dir}} --fault opt"
    done = subprocess.run(command_line(train, "--json", "--out", "out"), capture_output=True)
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"], result["first_step"]) == (1, "diverged", 6)
    assert [(c["carrier"], c["confirmed"]) for c in result["culprits"]] == [("optimizer", True)]
    assert all(result["damage"][name] > 0 for name in ("weights", "predictions", "in_updates"))
    assert json.loads((tmp_path / "out/audit.json").read_text()) == result
    assert (tmp_path / "out/report.html").exists()


@pytest.mark.slow
def test_a_console_script_whose_state_is_all_local(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, pathlib, trainer_class\n"
        "def main():\n"
        "    trainer = trainer_class.Trainer(pathlib.Path(sys.argv[1]), {'opt'})\n"
        "    if sys.argv[2:]: trainer.load()\n"
        "    trainer.fit()\n"
    )
    script = tmp_path / "train-job"  # as an installer writes one
    script.write_text(f"#!{sys.executable}\nimport sys\nfrom job import main\nsys.exit(main())\n")
    script.chmod(0o755)
    train = [f"PYTHONPATH={SCRIPTS}", script, "{dir}"]
    result = tm.audit_resume(train, [*train, "resume"], steps=3)
    assert [(c.carrier, c.confirmed) for c in result.culprits] == [("optimizer", True)]


def outputs_of_an_audit(script, folder):
    train = [sys.executable, script, "--out", "{dir}"]
    result = tm.assert_resumes_exactly(train, [*train, "--resume"], debug=folder)
    runs = (folder / f"run-{number}" for number in range(1, result.runs + 1))
    return [(run / "output.txt").read_text().splitlines() for run in runs]


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="runs start warm only on Linux")
def test_a_watched_run_is_an_unwatched_one_whether_it_starts_cold_or_warm(tmp_path):
    script = tmp_path / "train.py"
    source = "import sys\nprint('torch' in sys.modules, hash('a'))\n"
    source += (SCRIPTS / "trainer_class.py").read_text()
    script.write_text(source)
    plain = subprocess.check_output([sys.executable, script, "--out", tmp_path], text=True)
    plain = privacy.shareable_output(plain, [str(script)])
    for audit, warm in [("first", "False True False"), ("second", "True True True")]:
        outputs = outputs_of_an_audit(script, tmp_path / audit)
        assert {lines[-1] for lines in outputs} == {plain.splitlines()[-1]}
        assert [lines[0].split()[0] for lines in outputs] == warm.split()
        hashes = {lines[0].split()[1] for lines in outputs}
        assert len(hashes) == 3 or "PYTHONHASHSEED" in os.environ
    script.write_text("import sys\nsys.exit(f\"warm: {'torch' in sys.modules}\")")
    with pytest.raises(tm.InputError, match="warm: False"):
        outputs_of_an_audit(script, tmp_path / "edited")
    assert not (tmp_path / "edited/run-2").exists()


@pytest.mark.slow
def test_torchrun_with_one_rank():
    result = launched(torchrun(1), "flat.py", "tie", steps=3)
    assert [(c.carrier, c.confirmed) for c in result.culprits] == [("wiring", True)]


@pytest.mark.slow
def test_compilation_is_turned_off_and_said_so():
    train = [sys.executable, SCRIPTS / "flat.py", "--out", "{dir}", "--fault", "compile"]
    assert "torch.compile was turned off" in str(
        tm.assert_resumes_exactly(train, [*train, "--resume"])
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "fault"), [("with_lightning.py", "optimizer"), ("with_trainer.py", "rng")]
)
def test_frameworks_from_a_cold_start(script, fault):
    train = [sys.executable, SCRIPTS / script, "--out", "{dir}", "--fault", fault]
    with pytest.raises(AssertionError, match=f"confirmed by repair: {fault}"):
        tm.assert_resumes_exactly(train, [*train, "--resume"])
