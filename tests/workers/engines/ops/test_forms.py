"""The kernels as other CPUs get them: each form is tested if this CPU can run it, and otherwise compiled."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from busload.workers.engines.ops.cpu import target

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

X86 = "x86_64-unknown-linux-gnu"
AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
# The features of each, and the instruction that multiplies its bytes.
FORMS = {
    "portable": ("+sse2", "pmaddwd"),
    "AVX2": (AVX2, "vpmaddubsw"),
    "AVX2 VNNI": (f"{AVX2},+avxvnni", "vpdpbusd"),
    "AVX-512": (AVX512, "vpmaddubsw"),
    "AVX-512 VNNI": (f"{AVX512},+avx512vnni,+avx512bf16,+sse4a", "vpdpbusd"),
}


def python(features, *arguments):
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def assembly(features, *machine):
    return python(features, "-m", "tests.workers.engines.ops.forms", *machine)


@pytest.mark.parametrize("form", FORMS)
def test_a_form_equals_the_reference_or_at_least_compiles(form):
    features, instruction = FORMS[form]
    assert python(features, "-c", f"from {target.__name__} import FORM; print(FORM)").strip() == form
    if set(features.split(",")) <= set(target.FEATURES.split(",")):
        python(features, "-m", "pytest", "-q", "-x", str(Path(__file__).with_name("test_kernels.py")))
    else:
        assert instruction in assembly(features, X86, "x86-64", features)


def test_the_portable_form_compiles_to_vector_instructions_for_arm():
    assert "fmla\tv" in assembly("+avx,+f16c", "aarch64-unknown-linux-gnu", "neoverse-n1", "")
