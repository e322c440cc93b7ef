"""The Triton passes where there is no GPU: run by Triton's interpreter, and compiled for a card that is not there.

This shows wrong arithmetic, and a release of Triton that rejects a pass. Races and speed need `make gpu-check`.
"""

import os
import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from batches import check, defined, drawn, statistic_of
from programs import run
from samples import close
from torch_pccc._kernels.walk import forms_of

pytestmark = [pytest.mark.heavy, pytest.mark.program]
H100 = SimpleNamespace(multi_processor_count=132)


def planned_cases(seeds):
    """Yield a batch, its statistic, and the launch that the planner chooses for it."""
    from torch_pccc._kernels.cuda import agreement

    for seed in seeds:
        batch, rules = drawn(seed)
        statistic = statistic_of(rules, random.Random(seed).choice(["micro", None]))
        with mock.patch("torch.cuda.get_device_properties", return_value=H100):
            launch = agreement._plan(statistic, forms_of(batch), torch.device("cuda"))
        if launch is not None:
            yield batch, statistic, launch


@np.errstate(all="ignore")
def interpret(seeds):
    from torch_pccc._kernels.cuda.agreement import add_apart

    for batch, statistic, launch in planned_cases(seeds):
        expected = defined(statistic, batch)
        found = add_apart(launch, torch.zeros_like(expected), batch)
        check(found, expected, batch, statistic.rules, may_hand_back=False)
        if batch.size < 2000:  # a state that is large already must be rounded only once
            late = torch.full_like(found, 1e9)
            close(add_apart(launch, late.clone(), batch).nan_to_num(), (late + found).nan_to_num(), 0)
        print("agrees")


def compile_for_an_h100(seeds):
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", 90, 32)
    driver = mock.Mock(**{"get_current_target.return_value": target, "get_current_device.return_value": 0})
    triton.runtime.driver.set_active(driver)
    run_or_compile = triton.JITFunction.run

    def only_compile(function, *arguments, **options):
        compiled = run_or_compile(function, *arguments, **options | {"warmup": True})
        assert compiled.asm["cubin"]
        print(function.__name__)

    with mock.patch.object(triton.JITFunction, "run", only_compile):
        for batch, statistic, launch in planned_cases(seeds):
            launch(torch.zeros(statistic.fields.size, dtype=torch.float64), batch)


def in_a_new_process(function, seeds, **variables):
    """Triton decides between compiling and interpreting when a pass is imported."""
    pytest.importorskip("triton")
    program = f"import runpy; runpy.run_path({__file__!r})[{function.__name__!r}]({seeds!r})"
    return run("-c", program, env=os.environ | variables).split()


def test_the_interpreted_passes_agree_with_the_definition():
    assert in_a_new_process(interpret, range(60), TRITON_INTERPRET="1").count("agrees") > 50


def test_every_pass_compiles(tmp_path):
    compiled = in_a_new_process(compile_for_an_h100, range(24), TRITON_CACHE_DIR=str(tmp_path))
    assert {"sum_positions", "scan_rows", "sum_columns", "sum_labels"} <= set(compiled)
