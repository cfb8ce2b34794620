"""The command, the stubs, and the examples."""

import json
import os
import sys

from jobs import ROOT, TUTTI, library, output_of


def test_the_command_starts_itself_again():
    report = json.loads(output_of(*TUTTI, *"bench allreduce -n 2 --sizes 1K --iters 2 --format json".split()))
    assert [(row["ranks"], row["wrong"]) for row in report["results"]] == [(2, 0)]


def test_importing_loads_no_other_library():
    script = "import sys, tutti_ccl; print({'numpy', 'torch', 'pyarrow'} & set(sys.modules))"
    assert output_of(sys.executable, "-c", script) == "set()\n"


def test_the_stubs_are_those_of_the_library(tmp_path):
    library("mypy")
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nignore_missing_imports = true\n"
        "[mypy-torch.*,pandas.*,polars.*,numpy.*]\nfollow_imports = skip\nfollow_imports_for_stubs = true\n"
    )
    assert "Success" in output_of(
        sys.executable, *"-m mypy.stubtest --mypy-config-file mypy.ini tutti_ccl._native".split(), cwd=tmp_path
    )


def test_the_example():
    printed = output_of(*TUTTI, "run", "-n", 3, "--", sys.executable, ROOT / "examples/arrays.py")
    assert "3 ranks found y = 3.000x + 1.000" in printed


def test_the_slurm_script(tmp_path):
    """With an srun of its own, which gives each task the variables that Slurm documents."""
    srun = """#!/bin/sh
        export SLURM_JOB_ID=$$ SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1
        seq 0 1 | xargs -P 2 -I {} env SLURM_PROCID={} SLURM_LOCALID={} "$@"
    """
    programs = {
        "srun": srun,
        "tutti": f'#!/bin/sh\nexec {" ".join(TUTTI)} "$@"',
        "python": f'#!/bin/sh\nexec {sys.executable} "$@"',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_SUBMIT_DIR": str(ROOT)}
    printed = output_of("bash", ROOT / "examples/slurm.sbatch", env=environment, cwd=tmp_path)
    assert "allreduce" in printed and "2 ranks found y = 3.000x + 1.000" in printed
