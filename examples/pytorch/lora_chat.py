"""Fine-tunes a small chat model with LoRA on a JSONL file of yours, and saves the adapter.

    python examples/pytorch/lora_chat.py chats.jsonl --batch-size 4

Run it on every machine, with GRADNET_COORDINATOR set to the coordinator's invitation and a batch
size that suits the machine. Without that variable it trains alone. Each line is one conversation:

    {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}]}
"""

import argparse
import hashlib
import json
import os
import random
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import gradnet.transformers


def read(path):
    """Each conversation as a prompt, and the last answer, which the model is to learn."""
    try:
        data, rows = path.read_bytes(), []
        text = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"can't read {path} as UTF-8 text: {error}") from None
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            turns = json.loads(line)["messages"]
            *prompt, answer = [
                {"role": t["role"], "content": str.strip(t["content"])} for t in turns
            ]
        except (ValueError, LookupError, TypeError) as error:
            raise SystemExit(
                f'{path}, line {number}: expected {{"messages": [{{"role": ..., "content": ...}}, '
                f"...]}} on one line ({type(error).__name__}: {error})"
            ) from None
        if not prompt or answer["role"] != "assistant":
            raise SystemExit(
                f"{path}, line {number}: expected a prompt, then an assistant's answer"
            )
        rows.append({"prompt": prompt, "completion": [answer]})
    if len(rows) < 2:
        raise SystemExit(f"{path} needs at least two conversations: one is held out")
    return rows


def main(chats, model, out, batch_size, epochs, local_steps):
    rows = read(chats)
    random.Random(0).shuffle(rows)
    held_out = min(max(len(rows) // 10, 1), 500)
    # A peer with another file or model is refused, and checkpoints of those aren't resumed.
    job = f"chats-{hashlib.sha256(json.dumps([model, rows]).encode()).hexdigest()[:12]}"
    checkpoints = Path(out, job)
    torch.manual_seed(0)
    trainer = SFTTrainer(
        model,
        SFTConfig(
            str(checkpoints),
            per_device_train_batch_size=batch_size,
            per_device_eval_batch_size=4,
            num_train_epochs=epochs,
            learning_rate=5e-4,
            eval_strategy="epoch",
            logging_steps=1,
            save_steps=50,
            save_total_limit=2,
            bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(),
            gradient_checkpointing=torch.cuda.is_available(),
            dataloader_pin_memory=torch.cuda.is_available(),
        ),
        train_dataset=Dataset.from_list(rows[held_out:]),
        eval_dataset=Dataset.from_list(rows[:held_out]),
        peft_config=LoraConfig(
            r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
    )
    gradnet.transformers.distribute(trainer, job=job, local_steps=local_steps)

    before = trainer.evaluate()["eval_loss"]
    result = trainer.train(resume_from_checkpoint=any(checkpoints.glob("*/trainer_state.json")))
    trainer.save_model(out)
    loss = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry][-1]
    seconds, score = result.metrics["train_runtime"], f"held-out loss {loss:.4f} from {before:.4f}"
    print(f"done at step {result.global_step} after {seconds:.0f} s: {score}")
    print(f"load the adapter with peft.AutoPeftModelForCausalLM.from_pretrained({out!r})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("chats", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", default="adapter")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--local-steps", type=int, help="use DiLoCo, as on slow links")
    main(**vars(parser.parse_args()))
