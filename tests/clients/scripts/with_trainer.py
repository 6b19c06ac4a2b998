import datasets
import peft
import tokenizers
import torch
import transformers
import trl

import gradnet.transformers
from tests.clients.scripts.common import Network, Rows, Stream, die_if


class Faults(transformers.TrainerCallback):
    def __init__(self, dies_at):
        self.dies_at = dies_at

    def on_step_begin(self, args, state, control, **_):
        die_if(self.dies_at and state.global_step >= self.dies_at)


def arguments(kind, folder, batch, **settings):
    defaults = {
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": 4,
        "learning_rate": 0.05,
        "logging_steps": 1,
        "train_sampling_strategy": "sequential",
        "use_cpu": True,
        "disable_tqdm": False,
    }
    return kind(folder, **defaults | settings)


def classify(
    folder,
    batch,
    *,
    seed=0,
    dropout=0.0,
    stream=False,
    patience=None,
    resume=None,
    dies_at=None,
    scaler=None,
    peer={},  # noqa: B006
    **settings,
):
    """With a `patience`, the held-out labels are flipped, so that training makes them worse."""

    def recall(prediction):  # No mean over batches gives it.
        guesses = prediction.predictions.argmax(1)
        return {"recall": float(guesses[prediction.label_ids == 1].mean())}

    model = Network(seed, dropout)
    callbacks = [Faults(dies_at), *[transformers.EarlyStoppingCallback(patience)] * bool(patience)]
    trainer = transformers.Trainer(
        model,
        arguments(transformers.TrainingArguments, folder, batch, **settings),
        train_dataset=Stream() if stream else Rows(),
        eval_dataset=Rows(22, seed=1, flipped=bool(patience)),
        compute_metrics=recall,
        callbacks=callbacks,
    )
    if scaler:  # Trainer itself makes one only for a GPU.
        accelerator = trainer.accelerator
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scaler)
        accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"
    gradnet.transformers.distribute(trainer, **peer)
    output = trainer.train(resume)
    trainer.save_model()
    return model.report(log=trainer.state.log_history, output=output, state=trainer.state)


def fine_tune(folder, batch, **settings):
    """LoRA on a tiny language model, whose rows differ in length."""
    words = {word: n for n, word in enumerate(["<pad>", "</s>", *"abcdefghij"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>"
    )
    texts = [" ".join(("abcdefghij" * 3)[n % 7 :][: 2 + n * n % 13]) for n in range(70)]
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=12,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    trainer = trl.SFTTrainer(
        transformers.LlamaForCausalLM(config),
        arguments(trl.SFTConfig, folder, batch, bf16=False, **settings),
        train_dataset=datasets.Dataset.from_dict({"text": texts[:52]}),
        eval_dataset=datasets.Dataset.from_dict({"text": texts[52:]}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM"),
    )
    gradnet.transformers.distribute(trainer)
    trainer.train()
    trainer.save_model()
    weights = peft.get_peft_model_state_dict(trainer.model)
    return {"weights": weights, "log": trainer.state.log_history}
