"""Other projects' training loops run under the launcher unchanged."""

import pytest
from support.launching import write


@pytest.mark.heavy
def test_trainer_accelerate_and_fabric(launch, tmp_path):
    source = """
        import torch, torch.distributed as dist
        from accelerate import Accelerator
        from lightning.fabric import Fabric
        from transformers import Trainer, TrainingArguments

        class Net(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).mean()}

        def gradient(model, backward):
            backward(model(torch.tensor([dist.get_rank() + 1.0]))["loss"])
            return next(model.parameters()).grad.item()

        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        print("fabric", gradient(fabric.setup(Net(1, 1)), fabric.backward))

        accelerator = Accelerator(cpu=True)
        print("accelerate", gradient(accelerator.prepare(Net(1, 1)), accelerator.backward))

        options = TrainingArguments("out", use_cpu=True, per_device_train_batch_size=2, num_train_epochs=1)
        trainer = Trainer(Net(1, 1), options, train_dataset=[{"x": torch.ones(1)}] * 16)
        print("trainer", trainer.train().global_step)
    """
    run = launch("-n", 2, write(tmp_path / "train.py", source), env={"HF_HUB_OFFLINE": "1"}).ends()
    for result in ("fabric 1.5", "accelerate 1.5", "trainer 4"):
        assert run.stdout.count(result) == 2
