"""`watch` while a model trains."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from test_gradients import by_definition
from test_watch import flash_attn_func, tiny
from torch.utils.checkpoint import checkpoint

import attnfuzz

TOKENS = torch.arange(3, 27).view(2, 12)


def train(model):
    model.zero_grad()
    model(TOKENS, labels=TOKENS).loss.backward()
    return [one.grad for one in model.parameters()]


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "autocast"])
def test_a_healthy_model_passes_and_gets_the_same_gradients(implementation, precision):
    model = tiny("llama", implementation).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    with torch.autocast("cpu", enabled=precision == "autocast"):
        plain = train(model)
        with attnfuzz.watch() as calls:
            assert all(map(torch.equal, train(model), plain))
    assert [(one.status, one.gradients) for one in calls] == [("right", "right")] * 2, calls


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def test_a_wrong_backward_pass_in_one_layer_is_named_and_can_be_saved(monkeypatch, command):
    registry = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    right = registry["sdpa"]

    def planted(module, q, k, *others, **options):
        return right(module, q, Doubled.apply(k) if module.layer_idx == 1 else k, *others, **options)

    monkeypatch.setitem(registry._local_mapping, "sdpa", planted)
    model = tiny("llama", "sdpa")
    message = (
        r"(?s)layer model.layers.1.self_attn at step 0 \(sdpa\), in its backward pass.*dK.*pass is right"
    )
    with pytest.raises(attnfuzz.Failed, match=message), attnfuzz.watch() as calls:
        train(model)
    assert [(one.status, one.wrong_pass) for one in calls] == [("right", None), ("wrong", "backward")]
    calls[0].save("right.pt")
    calls[1].save("wrong.pt")
    passed, failed = (command("judge", name) for name in ("right.pt", "wrong.pt"))
    assert passed.returncode == 0 and "backward to dQ, dK, dV" in passed.stdout
    assert failed.returncode == 1 and "the fault is in the backward pass" in failed.stdout
    with pytest.raises(attnfuzz.Failed, match="within the bound: dQ, dV"):
        calls.check(cases=2, jobs=1)
    with attnfuzz.watch(backward=False) as calls:
        train(model)
    assert [one.gradients for one in calls] == [None] * 2


@pytest.mark.parametrize(
    "attend",
    [
        lambda x, y: F.scaled_dot_product_attention(x, x, x) + x,
        lambda x, y: F.scaled_dot_product_attention(x, y[:1], y[:1].detach(), is_causal=True),
        lambda x, y: F.scaled_dot_product_attention(x[0], key=y[0], value=y[1]),
        lambda x, y: flash_attn_func(x, y, y, causal=True),
        lambda x, y: checkpoint(F.scaled_dot_product_attention, x, y, y, use_reentrant=False),
        lambda x, y: checkpoint(F.scaled_dot_product_attention, x, y, y, use_reentrant=True),
    ],
)
def test_shared_tensors_and_checkpoints(attend):
    torch.manual_seed(0)
    with attnfuzz.watch() as calls:
        attend(*torch.randn(2, 2, 3, 9, 16, requires_grad=True)).square().sum().backward()
    assert [one.gradients for one in calls if one.gradients] == ["right"], calls


def test_a_loss_on_the_weights_is_not_taken_for_a_fault():
    model = tiny("llama", "eager")
    with pytest.warns(match="also depends on its attention weights"), attnfuzz.watch() as calls:
        result = model(TOKENS, labels=TOKENS, output_attentions=True)
        (result.loss + result.attentions[1].square().sum()).backward()
    assert [one.gradients for one in calls] == ["right", "not judged"]


@pytest.mark.parametrize(("change", "verdict"), [(torch.clone, "right"), (Doubled.apply, "wrong")])
def test_the_gradient_of_the_sinks(change, verdict, monkeypatch):
    def attention(module, q, k, v, mask, s_aux, **options):
        return by_definition(q, k, v, bias=mask, sinks=change(s_aux))[0].transpose(1, 2), None

    model = tiny("gpt_oss", "eager", num_local_experts=2, num_experts_per_tok=1)
    monkeypatch.setattr(transformers.models.gpt_oss.modeling_gpt_oss, "eager_attention_forward", attention)
    with attnfuzz.watch(raises=False) as calls:
        train(model)
    assert [one.gradients for one in calls] == [verdict] * 2, calls
    assert ("dSinks" in calls[0].text) == (verdict == "wrong")
