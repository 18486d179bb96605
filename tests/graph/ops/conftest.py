"""These tests compile a thousand tiny programs and run each once, so LLVM needn't optimise them."""

import pytest

# They pin down roundings and NaNs, which optimised machine code could treat otherwise.
ALWAYS_OPTIMISED = "test_narrow_types", "test_odd_values"


@pytest.fixture(autouse=True)
def _mostly_unoptimised(request):
    if request.path.stem not in ALWAYS_OPTIMISED:
        request.getfixturevalue("unoptimised")
