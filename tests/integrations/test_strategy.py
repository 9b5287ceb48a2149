"""fxcost's `Strategy` on several processes, against Lightning's own on one."""

import lightning
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxcost
from fxcost.errors import UsageError
from tests import routed
from tests.integrations import runs
from tests.runtime.ranks import on_ranks, shared_plan

PIPELINE = {"ranks": 2, "microbatches": 2, "schedule": "1f1b"}
SHARDED = {"data_parallel": 2, "shard": "full", "microbatches": 2}
BATCH = 8
sweep = pytest.mark.sweep
pytestmark = pytest.mark.filterwarnings("ignore")


def convolutions():
    blocks = [nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU()) for _ in range(2)]
    return nn.Sequential(nn.Conv2d(3, 4, 3), *blocks, nn.Flatten(), nn.Linear(144, 4))


def transformer():
    from timm.models.vision_transformer import VisionTransformer

    return VisionTransformer(img_size=8, patch_size=4, num_classes=4, embed_dim=16, depth=2, num_heads=2)


def experts():
    tokens = nn.Sequential(nn.Flatten(2), nn.Linear(64, 32))
    return nn.Sequential(tokens, routed.Routed("balanced"), nn.Flatten(), nn.Linear(96, 4))


class Classifier(lightning.LightningModule):
    def __init__(self, network=convolutions):
        super().__init__()
        torch.manual_seed(0)
        self.network = network()
        self.accuracy, self.held_out = (torchmetrics.Accuracy("multiclass", num_classes=4) for _ in range(2))
        self.seen = torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        images, labels = batch
        logits = self.network(images)
        loss = nn.functional.cross_entropy(logits, labels, label_smoothing=0.1 * self.current_epoch)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log_dict({"accuracy": self.accuracy(logits, labels), "largest": logits.max()})
        self.log("epoch_accuracy", self.accuracy, on_step=False, on_epoch=True)
        return {"loss": loss, "guesses": logits.argmax(-1)}

    def on_before_optimizer_step(self, optimizer):
        if pipeline := getattr(self.trainer.strategy, "pipeline", None):
            self.log("norm", pipeline.clip_grad_norm_(float("inf")))
        else:
            self.log("norm", nn.utils.clip_grad_norm_(self.parameters(), float("inf")))

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        logits = self.network(images)
        self.held_out.update(logits, labels)
        self.seen.update(len(labels))
        self.log_dict({"val_loss": nn.functional.cross_entropy(logits, labels).item(), "val": self.held_out})
        self.log("seen", self.seen)

    def predict_step(self, batch):
        return self.network(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, fused=True)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Recording(lightning.Callback):
    def __init__(self):
        self.logs = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self._note(trainer, guesses=outputs["guesses"].sum(), returned=outputs["loss"])

    def on_validation_end(self, trainer, module):
        self._note(trainer)

    def _note(self, trainer, **more):
        self.logs.append({key: float(value) for key, value in (trainer.callback_metrics | more).items()})


def loader(count, shuffle=False):
    generator = torch.Generator().manual_seed(count)
    data = TensorDataset(
        torch.randn(count, 3, 8, 8, generator=generator), torch.randint(4, (count,), generator=generator)
    )
    return DataLoader(data, BATCH // (dist.get_world_size() if dist.is_initialized() else 1), shuffle=shuffle)


def trainer_for(module, layout, **options):
    usual = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    usual |= {"max_epochs": 2, "gradient_clip_val": 0.5, "enable_checkpointing": False}
    if dist.is_initialized():
        runs.join()
        loss = {"loss_fn": nn.functional.cross_entropy, "target": torch.zeros(BATCH, dtype=torch.long)}
        plan = layout and shared_plan(module.network, None, args=torch.zeros(BATCH, 3, 8, 8), **loss, **layout)
        usual |= {"strategy": fxcost.integrations.Strategy(plan), "devices": dist.get_world_size()}
    return lightning.Trainer(**usual | options)


def fit(layout, network, count, options):
    module, recording = Classifier(network), Recording()
    trainer_for(module, layout, callbacks=[recording], **options).fit(module, loader(count, True), loader(12))
    return recording.logs


@pytest.mark.parametrize(
    "processes, layout, network, count, options",
    [
        (2, PIPELINE, convolutions, 24, {"accumulate_grad_batches": 2}),
        pytest.param(2, PIPELINE, transformer, 36, {}, marks=sweep),
        pytest.param(2, SHARDED, transformer, 36, {}, marks=sweep),
        pytest.param(4, PIPELINE | SHARDED, transformer, 36, {}, marks=sweep),
        pytest.param(2, {"context_parallel": 2}, transformer, 16, {"gradient_clip_algorithm": "value"}, marks=sweep),
        pytest.param(2, None, convolutions, 36, {"precision": "64-true"}, marks=sweep),
        pytest.param(2, {"data_parallel": 2, "expert_parallel": 2}, experts, 19, {}, marks=sweep),
    ],
    ids=["accumulated", "pipeline", "sharded", "both", "context", "no plan", "experts and a short batch"],
)
def test_logs_equal_lightning_s_own(processes, layout, network, count, options):
    expected = fit(None, network, count, options)
    for found in on_ranks(processes, fit, layout, network, count, options):
        runs.assert_same_logs(found, expected)


def fit_with_checkpoints(folder, layout, epochs, resume):
    module, recording = Classifier(), Recording()
    saving = ModelCheckpoint(folder, monitor="val_loss", save_last=True)
    trainer = trainer_for(module, layout, callbacks=[recording, saving], enable_checkpointing=True, max_epochs=epochs)
    trainer.fit(module, loader(16), loader(12), ckpt_path=resume)
    best = trainer.validate(module, loader(12), ckpt_path="best", verbose=False)
    predicted = torch.cat(trainer.predict(module, loader(12)))
    return [each["returned"] for each in recording.logs if "returned" in each], best[0]["val_loss"], predicted


@sweep
def test_it_resumes_under_another_layout_and_finds_the_best(tmp_path):
    losses, *best = fit_with_checkpoints(tmp_path / "stock", None, 3, None)
    folder = tmp_path / "planned"
    on_ranks(2, fit_with_checkpoints, folder, PIPELINE, 1, None)
    for found in on_ranks(2, fit_with_checkpoints, folder, SHARDED, 3, folder / "last.ckpt"):
        torch.testing.assert_close(found, (losses[2:], *best), rtol=1e-4, atol=1e-6)
    assert len(list(folder.glob("epoch=*"))) == 1


class LogsItsRate(Classifier):
    def training_step(self, batch, batch_idx):
        self.log("rate", self.trainer.optimizers[0].param_groups[0]["lr"])
        self.log("index", float(batch_idx))
        return super().training_step(batch, batch_idx)


def fit_logging_the_rate():
    module, recording = LogsItsRate(), Recording()
    trainer_for(module, PIPELINE, callbacks=[recording], max_epochs=1).fit(module, loader(32))
    return recording.logs


@sweep
def test_a_step_sees_the_trainer_as_it_is_now():
    runs.assert_same_logs(on_ranks(2, fit_logging_the_rate)[0], fit_logging_the_rate())


class Keeping(Classifier):
    kept = None

    def training_step(self, batch, batch_idx):
        self.kept = super().training_step(batch, batch_idx)
        return self.kept


def refusals():
    manual = Classifier()
    manual.automatic_optimization = False
    for module, words in ((manual, "automatic_optimization=False"), (Keeping(), r"keeps a tensor in self\.kept")):
        with pytest.raises(UsageError, match=words):
            trainer_for(module, PIPELINE, gradient_clip_val=None).fit(module, loader(16))


@sweep
def test_what_cannot_be_honoured_is_refused_by_name():
    on_ranks(2, refusals)
