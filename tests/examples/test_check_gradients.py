import jax
import pytest

import pallas_ops
from examples.check_gradients import check_kernels, main
from tests.support.tiers import full

pytestmark = pytest.mark.usefixtures("unoptimised")


@pytest.mark.slow
@pytest.mark.parametrize("implementation", [None, full("interpret")])
def test_every_gradient_agrees(implementation, capsys):
    main(implementation)
    assert capsys.readouterr().out.count("agree") == 7


def test_a_wrong_gradient_is_caught(monkeypatch):
    def gelu(x, implementation):
        return 0.9 * jax.nn.gelu(x) + 0.1 * jax.lax.stop_gradient(jax.nn.gelu(x))

    monkeypatch.setattr(pallas_ops, "gelu", gelu)
    with pytest.raises(AssertionError, match="VJP"):
        check_kernels("xla")
