"""Hugging Face's Trainer fine-tunes the last block of DistilGPT2 on Python's reference manual.

It is the example of release 0.1.0, whose users have copied it. To Trainer, each peer is a job of
its own on one device. The model comes from the Hugging Face Hub, and the text with Python.
"""

import argparse
import os
import random
import tempfile
from pydoc_data.topics import topics

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import torch
import transformers
from report import report

from gradnet.torch import DistributedOptimizer

MODEL = "distilbert/distilgpt2"


class PeerTrainer(transformers.Trainer):
    def __init__(self, peer, steps, **keywords):
        super().__init__(callbacks=[StopWithTheRun(peer, steps)], **keywords)
        self.peer = peer

    def training_step(self, model, inputs, num_items_in_batch=None):
        # Trainer divides the loss by the tokens of all the batches that it accumulates for a step.
        self.peer.add_weight(num_items_in_batch / self.current_gradient_accumulation_steps)
        return super().training_step(model, inputs, num_items_in_batch)


class StopWithTheRun(transformers.TrainerCallback):
    """Trainer counts this peer's calls of `step`. A late joiner has made fewer than the run."""

    def __init__(self, peer, steps):
        self.peer = peer
        self.steps = steps

    def on_step_end(self, args, state, control, **_):
        print(f"step {self.peer.global_step} of {self.steps}")
        control.should_training_stop = self.peer.global_step >= self.steps


def load():
    """The model, a function that makes a batch, paragraphs to train on, and a held-out batch."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    model.transformer.h[-1].requires_grad_(True)
    model.loss_type = "ForCausalLM"  # Else Trainer counts first tokens, which GPT-2 never predicts.
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    texts = {" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")}
    texts = sorted(text for text in texts if len(text) > 60 and text.endswith("."))
    random.Random(0).shuffle(texts)
    paragraphs = [tokenizer(text, truncation=True, max_length=40) for text in texts]
    return model, collate, paragraphs[16:], collate(paragraphs[:16])


def train(model, collate, paragraphs, steps):
    adamw = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
    with (
        DistributedOptimizer(adamw, model, max_grad_norm=1.0) as peer,
        tempfile.TemporaryDirectory() as unused,
    ):
        scheduler = transformers.get_linear_schedule_with_warmup(peer, 0, steps)
        peer.track(scheduler=scheduler)
        arguments = transformers.TrainingArguments(
            unused,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_grad_norm=0,  # Trainer would clip this peer's gradient, not the group's.
            seed=peer.seed,  # With one seed, all would draw the same batches.
            max_steps=10**9,  # StopWithTheRun ends it.
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        PeerTrainer(
            peer,
            steps,
            model=model,
            args=arguments,
            train_dataset=paragraphs,
            data_collator=collate,
            optimizers=(peer, scheduler),
        ).train()
    return peer


@torch.no_grad()
def loss_on(model, batch):
    return model.eval()(**batch.to(model.device)).loss.item()


def main(steps):
    model, collate, paragraphs, held_out = load()
    before = loss_on(model, held_out)
    peer = train(model, collate, paragraphs, steps)
    report(peer, model, f"held-out loss {loss_on(model, held_out):.3f} from {before:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=10)
    main(**vars(parser.parse_args()))
