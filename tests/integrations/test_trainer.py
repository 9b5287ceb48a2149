"""fxcost's `Trainer` on several processes, against transformers' own on one."""

import functools
import inspect
import os
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
import transformers

import fxcost
from fxcost.errors import FxcostError, UsageError
from tests import routed
from tests.integrations import runs
from tests.integrations.runs import assert_same_logs, logs_of, trainer_for
from tests.runtime.ranks import on_ranks

PIPELINE = {"ranks": 2, "microbatches": 4, "schedule": "1f1b"}
SHARDED = {"data_parallel": 2, "shard": "full", "microbatches": 2}
BOTH = PIPELINE | SHARDED
sweep = pytest.mark.sweep


def meshes(*rows):
    return pytest.mark.parametrize("processes, layout", rows, ids=str)


def train(folder, layout, build=runs.llama, base=transformers.Trainer, given=None, options=None):
    trainer = trainer_for(folder, layout, build(), base, given, **options or {})
    trainer.train()
    return logs_of(trainer)


def compare(folder, processes, layout, *args, tolerance=1e-4):
    expected = train(folder / "stock", None, *args)
    for found in on_ranks(processes, train, folder / "planned", layout, *args):
        assert_same_logs(found, expected, tolerance)


def adapted():
    return runs.with_lora(runs.llama())


@sweep
@meshes(
    (2, PIPELINE | {"recompute": "full", "schedule": "gpipe"}),
    (2, SHARDED),
    (4, BOTH),
    (2, {"tensor_parallel": 2}),
    (2, {"context_parallel": 2}),
    (2, None),
    (1, None),
)
def test_logs_equal_the_stock_trainer_s(tmp_path, processes, layout):
    compare(tmp_path, processes, layout, runs.llama, transformers.Trainer, None, {"max_steps": 10})


@sweep
@meshes((2, PIPELINE), (2, SHARDED), (4, BOTH))
def test_lora(tmp_path, processes, layout):
    compare(tmp_path, processes, layout, adapted, transformers.Trainer, None, {"max_steps": 10})


def mixtral():
    torch.manual_seed(0)
    return routed.build("mixtral", output_router_logits=True)[0]


@sweep
def test_split_experts_keep_each_batch_s_own_balancing_loss(tmp_path):
    layout = {"data_parallel": 2, "expert_parallel": 2}
    data = {"train_dataset": runs.samples(15, 1), "eval_dataset": runs.samples(5, 2)}  # the last batches are uneven
    compare(tmp_path, 2, layout, mixtral, transformers.Trainer, {"compute_metrics": None, **data})


@sweep
@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing_factor": 0.1, "max_grad_norm": 0, "include_num_input_tokens_seen": "non_padding"},
        {"activation_checkpointing": True, "optim": "adafactor", "lr_scheduler_type": "cosine"},
        {"prediction_loss_only": True, "eval_on_start": True, "dataloader_drop_last": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_arguments_keep_their_meaning(tmp_path, options):
    compare(tmp_path, 2, PIPELINE, runs.llama, transformers.Trainer, None, options)


@sweep
def test_bf16_equals_the_stock_trainer_s_to_its_rounding(tmp_path):
    given = {"compute_metrics": None}
    compare(tmp_path, 2, PIPELINE, runs.llama, transformers.Trainer, given, {"bf16": True}, tolerance=2**-7)


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1, "dropout_rate": 0, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=runs.VOCABULARY, use_cache=False, **sizes)
    )


def generated(prediction):
    return {"tokens": prediction.predictions.sum()}


@sweep
def test_evaluation_that_generates(tmp_path):
    options = {"kind": transformers.Seq2SeqTrainingArguments, "predict_with_generate": True, "generation_max_length": 4}
    compare(tmp_path, 2, PIPELINE, t5, transformers.Seq2SeqTrainer, {"compute_metrics": generated}, options)


def count_traces(folder):
    model, calls = runs.llama(), []
    model.lm_head.register_forward_hook(functools.partial(_note, calls.append))
    trainer = trainer_for(folder, PIPELINE, model, given={"train_dataset": runs.samples(64, 0, (4,))}, eval_steps=99)
    trainer.train()
    first = len(calls)
    trainer.train()
    return first, len(calls)


def _note(append, *_):
    append(None)


@sweep
def test_steady_steps_are_not_traced_again(tmp_path):
    for first, later in on_ranks(2, count_traces, tmp_path):
        assert 0 < first == later


class Annealed(transformers.Trainer):
    """Its loss is each batch's mean, and follows the trainer's state. It logs a metric of its own."""

    loss_is_scaled_for_ga = False

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.peaks = []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        loss = output.loss + (self.state.global_step // 2) * output.logits.square().mean()
        self.peaks.append(self.accelerator.gather_for_metrics(output.logits.max()).item())
        return (loss, output) if return_outputs else loss

    def log(self, logs, start_time=None):
        super().log({**logs, "peaks": sum(self.peaks)}, start_time)


@sweep
def test_a_subclass_s_own_loss_and_metric(tmp_path):
    compare(tmp_path, 2, PIPELINE, runs.llama, Annealed, {"compute_metrics": None})


def supervised(folder, layout, lora):
    import datasets
    import peft
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(at): at for at in range(runs.VOCABULARY)}, "1"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    given = {
        "train_dataset": datasets.Dataset.from_list(runs.samples(20, 1)),
        "eval_dataset": datasets.Dataset.from_list(runs.samples(6, 2)),
        "processing_class": tokenizer,
        "data_collator": None,
        "compute_metrics": None,
        "peft_config": peft.LoraConfig(r=2, task_type="CAUSAL_LM") if lora else None,
    }
    options = {"kind": trl.SFTConfig, "max_steps": 10, "bf16": False, "pad_to_multiple_of": None}
    return train(folder, layout, runs.llama, trl.SFTTrainer, given, options)


@sweep
@meshes((2, PIPELINE), (2, SHARDED), (4, BOTH), (2, None))
def test_trl_s_trainer_with_its_own_metrics(tmp_path, processes, layout):
    expected = supervised(tmp_path / "stock", None, layout is None)
    assert {"entropy", "mean_token_accuracy", "num_tokens"} <= expected[0].keys()
    for found in on_ranks(processes, supervised, tmp_path / "planned", layout, layout is None):
        assert_same_logs(found, expected)


@sweep
def test_the_plain_head_computes_what_trl_s_does():
    from trl.kernels import ChunkedLogProbFunction

    from fxcost.integrations.trl_heads import scores_of_tokens

    names = list(inspect.signature(scores_of_tokens).parameters)
    assert list(inspect.signature(ChunkedLogProbFunction.forward).parameters) == ["ctx", *names]
    outputs = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    tensors = torch.randn(30, 4), torch.randn(9, 4), torch.randn(9), torch.randint(7, (30,))
    given = (*tensors, 0.7, 4, 3.0, 1.5, outputs, None, None, 7)
    torch.testing.assert_close(scores_of_tokens(*given), ChunkedLogProbFunction.apply(*given))


SAVING = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2, "max_steps": 6}
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}


def train_and_save(folder, layout, build, options):
    trainer = trainer_for(folder, layout, build(), **options)
    trainer.train()
    trainer.save_model()
    prompt = torch.tensor([[3, 4, 5]])
    with trainer.pipeline.whole_model() if dist.is_initialized() else torch.no_grad():
        scores = trainer.model.generate(
            input_ids=prompt, max_new_tokens=2, output_logits=True, return_dict_in_generate=True
        )
    return logs_of(trainer), torch.stack(scores.logits), trainer.predict(runs.samples(3, 4, (4,))).predictions


@pytest.mark.parametrize(
    "layout, build, options",
    [
        (PIPELINE, runs.llama, {"max_steps": 4, "save_total_limit": 1}),
        pytest.param(SHARDED, adapted, {"save_only_model": True}, marks=sweep),
        pytest.param(PIPELINE, runs.llama, {"save_only_model": True}, marks=sweep),
    ],
    ids=["pipeline", "sharded adapter", "weights alone"],
)
def test_training_keeps_the_best_model_and_saves_it(tmp_path, layout, build, options):
    stock, planned, options = tmp_path / "stock", tmp_path / "planned", SAVING | BEST | options
    logs, *outputs = train_and_save(stock, None, build, options)
    for found, *own in on_ranks(2, train_and_save, planned, layout, build, options):
        assert_same_logs(found, logs)
        torch.testing.assert_close(own, outputs, rtol=1e-4, atol=1e-5)
    assert {each.name for each in planned.glob("checkpoint-*")} == {each.name for each in stock.glob("checkpoint-*")}
    torch.testing.assert_close(loaded(planned, build), loaded(stock, build), rtol=1e-4, atol=1e-5)


def loaded(folder, build=runs.llama):
    if build is adapted:
        import peft

        return peft.PeftModel.from_pretrained(runs.llama(), folder).state_dict()
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


class Killing(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 5:
            os.kill(os.getpid(), signal.SIGKILL)


def resume(folder, layout):
    trainer = trainer_for(folder, layout, **SAVING)
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model()
    return logs_of(trainer)


@sweep
@meshes((2, SHARDED), (4, BOTH))
def test_a_killed_run_resumes_under_another_layout(tmp_path, processes, layout):
    stock = trainer_for(tmp_path / "stock", None, **SAVING)
    stock.train()
    folder, given = tmp_path / "planned", {"callbacks": [Killing()]}
    with pytest.raises(FxcostError, match="died"):
        on_ranks(2, train, folder, PIPELINE, runs.llama, transformers.Trainer, given, SAVING)
    shutil.copytree(folder / "checkpoint-2", folder / "checkpoint-5", ignore=lambda *_: ["trainer_state.json"])
    for found in on_ranks(processes, resume, folder, layout):
        assert_same_logs(found[:-1], logs_of(stock)[:-1])  # the last has the mean loss since resuming
    torch.testing.assert_close(loaded(folder), stock.model.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "name, value",
    [("auto_find_batch_size", True), ("bf16_full_eval", True), ("optim", "lomo"), ("save_on_each_node", True)],
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(tmp_path, name, value):
    with pytest.raises(UsageError, match=f"{name} cannot be honoured"):
        fxcost.integrations.Trainer(runs.llama(), runs.arguments(tmp_path, **{name: value}))


class Keeping(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        self.last = model(**inputs).loss
        return self.last


class Gathering(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        loss = model(**inputs).loss
        return loss / self.accelerator.gather(loss).item()


def refusals(folder):
    for base, words in ((Keeping, r"keeps a tensor in self\.last"), (Gathering, "before its loss is complete")):
        with pytest.raises(UsageError, match=words):
            train(folder, PIPELINE, runs.llama, base)
    with pytest.raises(UsageError, match="The plan computes in bfloat16"):
        train(folder, PIPELINE | {"autocast": torch.bfloat16})
    train(folder, PIPELINE, options=SAVING | {"max_steps": 2})
    with pytest.raises(UsageError, match="A step had 8 samples"):
        trainer_for(folder, PIPELINE, gradient_accumulation_steps=1).train(resume_from_checkpoint=True)


@sweep
def test_what_would_silently_differ_is_refused(tmp_path):
    on_ranks(2, refusals, tmp_path)


def test_transformers_still_has_each_method_that_is_overridden():
    own = {name for name, item in vars(fxcost.integrations.Trainer).items() if inspect.isfunction(item)}
    assert own - set(dir(transformers.Trainer)) == {"_take", "_example", "_own_optimizer", "_as_one_process"}
    assert "has_mixed_dtensor" in transformers.Trainer.create_optimizer.__code__.co_names
