"""The lines at which the user's functions stand."""

import runpy


def test_a_launchers_main_does_not_hide_the_scripts(tmp_path):
    script, launcher = tmp_path / "train.py", tmp_path / "launch.py"
    script.write_text("from trainmem.observe.tracking import lines\nat = lines.users_lines()\n")
    launcher.write_text(f"import runpy\nat = runpy.run_path({str(script)!r}, None, __name__)['at']")
    lines = runpy.run_path(str(launcher), run_name="__main__")["at"]
    assert lines["__main__:<module>"] == (str(script), 2)
