import pytest


@pytest.fixture(autouse=True)
def _unoptimised(request):
    if request.path.name != "test_costs.py":  # Programs for a GPU stay optimised.
        request.getfixturevalue("unoptimised")
