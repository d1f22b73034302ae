"""An owner's own training script. As a program, it trains in as many processes as it is told."""

import json
import os
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from nodeagent.outside.callback import RoundhouseCallback

ARGUMENTS = {
    "max_steps": 8,
    "per_device_train_batch_size": 2,
    "learning_rate": 1e-2,
    "logging_steps": 1,
    "save_strategy": "no",
    "use_cpu": True,
    "bf16": False,
    "report_to": [],
    "disable_tqdm": True,
}


def conversations(count, start=0):
    return [
        {
            "messages": [
                {"role": "user", "content": f"{n} + {n}"},
                {"role": "assistant", "content": f"{2 * n}"},
            ]
        }
        for n in range(start, start + count)
    ]


class At(TrainerCallback):
    """Does something at the end of a step, before the callbacks that follow it."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step and state.is_world_process_zero:
            self.action()


def adapted(student, dtype=torch.float32, **lora):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(student, dtype=dtype)
    config = LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "target_modules": "all-linear"} | lora)
    return get_peft_model(model, config, autocast_adapter_dtype=False)


def trainer(student, output_dir, callbacks, model=None, **arguments):
    tokenizer = AutoTokenizer.from_pretrained(student)
    rows = [tokenizer(f"{n} + {n} = {2 * n}") for n in range(24)]
    return Trainer(
        model or adapted(student),
        TrainingArguments(output_dir, **ARGUMENTS | arguments),
        DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=rows[:20],
        eval_dataset=rows[20:],
        processing_class=tokenizer,
        callbacks=callbacks,
    )


def rank(number, ranks, student, folder):
    """Goes on until it is stopped, if there are several."""
    if ranks > 1:
        os.environ.update(RANK=str(number), LOCAL_RANK=str(number), WORLD_SIZE=str(ranks))
        os.environ.update(
            LOCAL_WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"
        )
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=number, world_size=ranks)
    callback = RoundhouseCallback(Path(folder).name, patience=0)
    arguments = {"max_steps": 10**6, "logging_steps": 500, "ddp_backend": "gloo"} if ranks > 1 else {}
    output = trainer(student, folder, [callback], **arguments).train()
    Path(folder, f"rank-{number}.json").write_text(json.dumps([output.global_step, callback.stopped]))


if __name__ == "__main__":
    ranks, *where = int(sys.argv[1]), *sys.argv[2:]
    # Forked, so that the imports are paid for once.
    torch.multiprocessing.start_processes(rank, (ranks, *where), ranks, start_method="fork")
