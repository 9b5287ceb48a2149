"""`pipe.metrics` beside the same function of an eager run on the whole batch."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, one_hot

import fxcost
from fxcost.passes import ChunkLoss
from tests.runtime.alone import LABELS, X, flat_gradient, mlp, one_rank, our_warnings, plan_for
from tests.runtime.ranks import assert_same_gradients, example, make_plan, on_ranks, unsplit


def of_sums(logits, labels):
    logits, labels = logits.flatten(0, -2), labels.flatten()
    kept, hits = labels != -100, logits.argmax(-1) == labels
    loss = cross_entropy(logits, labels)
    loss += 0.1 * logits.square().mean()
    return {
        "loss": loss,
        "same": loss,
        "perplexity": loss.detach().exp(),
        "accuracy": (hits & kept).sum() / kept.sum(),
        "as a pair": (hits.sum(), kept.sum()),
        "of selected": logits[kept].sigmoid().mean(),
        "precision": (logits[:, 0] * (logits[:, 1] > 0)).sum() / (logits[:, 1] > 0).sum().clamp(min=1),
        "rms": logits.square().mean().sqrt(),
        "tokens": kept.sum(),
        "positive": (logits > 0).sum(),
        "by class": one_hot(logits.argmax(-1), logits.shape[-1]).sum(0),
    }


def with_numbers(logits, labels):
    return of_sums(logits, labels) | {"samples": len(labels), "by size": logits.abs().sum() / logits.numel()}


def in_a_loop(logits, labels):
    total = sum(row.square().sum() for row in logits)
    return {"loss": (cross_entropy(logits, labels, reduction="sum"), (labels >= 0).sum()), "root": total.sqrt()}


def expected_of(loss_fn, output, labels):
    named = {name: item[0] / item[1] if type(item) is tuple else item for name, item in loss_fn(output, labels).items()}
    return {name: torch.as_tensor(item) for name, item in named.items()}


@pytest.mark.parametrize("microbatches", [1, 4, 8])
@pytest.mark.parametrize("loss_fn", [with_numbers, in_a_loop])
def test_each_metric_is_the_whole_batchs(loss_fn, microbatches):
    model, reference = mlp(), mlp()
    expected = expected_of(loss_fn, reference(X), LABELS)
    expected["loss"].backward()
    with one_rank(), our_warnings() as warned:
        pipe = plan_for(model, loss_fn=loss_fn, microbatches=microbatches).pipeline(model)
        assert pipe.metrics == {}
        torch.testing.assert_close(pipe.step(X, target=LABELS), expected["loss"])
        torch.testing.assert_close(pipe.metrics, expected)
        torch.testing.assert_close(flat_gradient(model), flat_gradient(reference))
        for size in (8, 4):
            x, labels = X[-size:] + 1, LABELS[-size:]
            pipe.evaluate(x, target=labels)
            torch.testing.assert_close(pipe.metrics, expected_of(loss_fn, reference(x), labels))
    assert not warned


def test_a_metric_that_is_no_formula_over_sums_is_the_whole_batchs():
    def loss_fn(logits, labels):
        spread = (logits - logits.mean()).abs().mean()
        others = {"top": logits.max(), "median": logits.median(), "guesses": logits.argmax(1), "spread": spread}
        return {"loss": cross_entropy(logits, labels), **others}

    model = mlp()
    with one_rank(), our_warnings() as warned:
        pipe = plan_for(model, loss_fn=loss_fn).pipeline(model)
        pipe.step(X, target=LABELS)
    torch.testing.assert_close(pipe.metrics, loss_fn(model(X), LABELS))
    assert not warned


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        (lambda loss, logits: {"total": loss}, "Name the loss"),
        (lambda loss, logits: {"loss": loss, "name": "run"}, "a str as the metric 'name'"),
    ],
)
def test_what_is_no_metric_is_refused(returned, words):
    with pytest.raises(fxcost.FxcostError, match=words):
        plan_for(mlp(), loss_fn=lambda logits, labels: returned(cross_entropy(logits, labels), logits))


def test_analyze_starts_backward_from_the_loss_alone():
    def loss_fn(logits, labels):
        return {"loss": cross_entropy(logits, labels), "gram": (logits @ logits.T).mean()}

    plain, named = (fxcost.analyze(mlp(), X, loss_fn=each, target=LABELS) for each in (cross_entropy, loss_fn))
    assert named.backward.macs == plain.backward.macs
    assert named.forward.macs == plain.forward.macs + 8 * 5 * 8


def _of_output(output, labels):
    return of_sums(output.logits, labels)


def _on_meshes():
    for options in [
        {"schedule": "zbv"},
        {"data_parallel": 2, "shard": "full", "passes": [ChunkLoss()]},
        {"tensor_parallel": 2},
    ]:
        model, _, kwargs, _ = example("llama")
        ids, labels = kwargs["input_ids"], kwargs["labels"]
        expected = expected_of(_of_output, model(ids), labels)
        reference, _ = unsplit(model, ids, loss_fn=lambda *pair: _of_output(*pair)["loss"], target=labels)
        pipe = make_plan(model, ids, loss_fn=_of_output, target=labels, microbatches=2, **options).pipeline(model)
        pipe.step(ids, target=labels)
        torch.testing.assert_close(pipe.metrics, expected)
        assert_same_gradients(pipe, reference)

    model, generator = mlp(), torch.Generator().manual_seed(2)
    batches = [
        (torch.randn(4, n, 6, generator=generator), torch.randint(5, (4, n), generator=generator)) for n in (3, 7)
    ]
    batches[1][1][:2, 2:] = -100
    x, labels = batches[dist.get_rank()]
    longest, target = (torch.cat([tensor, tensor]) for tensor in batches[1])
    plan = make_plan(model, longest, loss_fn=with_numbers, target=target, data_parallel=2, microbatches=2)
    pipe = plan.pipeline(model, local_batches=True)
    pipe.step(x, target=labels)
    x, labels = (torch.cat([tensor.flatten(0, 1) for tensor in each]) for each in zip(*batches, strict=True))
    expected = expected_of(with_numbers, model(x), labels) | {"samples": torch.tensor(8)}
    torch.testing.assert_close({name: pipe.metrics[name] for name in expected}, expected)

    pipe = plan.pipeline(model)
    pipe.evaluate(x[:1], target=labels[:1])  # which leaves one replica nothing
    torch.testing.assert_close(pipe.metrics, expected_of(with_numbers, model(x[:1]), labels[:1]), equal_nan=True)


def test_across_stages_shards_tensor_groups_and_local_batches_of_unequal_lengths():
    on_ranks(2, _on_meshes)


def _doubling_relu(graph_module):
    for node in graph_module.graph.find_nodes(op="call_function", target=torch.nn.functional.relu):
        node.args, node.kwargs, node.target = (node.args[0], 2), {}, torch.mul
    graph_module.recompile()
    return graph_module


def test_metrics_outlast_a_pass_that_changes_the_graph():
    def with_a_metric(output, target):
        return {"loss": (output - target).square().mean(), "largest": output.max()}

    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()), torch.randn(4, 4)
    with one_rank():
        pipe = make_plan(model, x, loss_fn=with_a_metric, target=x, passes=[_doubling_relu]).pipeline(model)
        pipe.step(x, target=x)
        torch.testing.assert_close(pipe.metrics["largest"], 2 * model[0](x).max())
