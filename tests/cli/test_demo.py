import pytest

from support import run_cli


@pytest.mark.train
def test_the_demo_runs_the_whole_chain(tmp_path):
    output = run_cli("demo", cwd=tmp_path).stdout
    assert "All data here is simulated" in output
    assert "8 of 8 verdicts are the same" in output
    assert (output.count("  pass  "), output.count("  fail  ")) == (2, 6)
    assert "mskacnn commission" in output
    assert (tmp_path / "mskacnn-demo" / "model" / "model.pb").is_file()
