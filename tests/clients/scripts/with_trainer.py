import accelerate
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


def arguments(kind, folder, batch, sharded=None, **settings):
    """`sharded` is FSDP2's kind of checkpoint: FULL or SHARDED."""
    defaults = {
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": 4,
        "learning_rate": 0.05,
        "logging_steps": 1,
        "train_sampling_strategy": "sequential",
        "use_cpu": True,
        "disable_tqdm": False,
    }
    if sharded:
        config = {"state_dict_type": f"{sharded}_STATE_DICT"} | settings.pop("fsdp_config", {})
        defaults |= {"fsdp": True, "fsdp_config": config}
    made = kind(folder, **defaults | settings)
    if sharded:  # Else accelerate would use DDP on CPUs.
        accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
    return made


def whole(weights):
    return {name: getattr(each, "full_tensor", each.clone)() for name, each in weights.items()}


def classify(
    folder,
    batch,
    *,
    seed=0,
    dropout=0.0,
    stream=False,
    held_out=None,
    patience=None,
    resume=None,
    dies_at=None,
    scaler=None,
    best_at=None,
    network=Network,
    kind=transformers.Trainer,
    callbacks=(),
    optimizers=lambda model: (None, None),
    trainings=1,
    evaluates_first=False,
    peer={},  # noqa: B006
    **settings,
):
    """With a `patience`, the held-out labels are flipped, so that training makes them worse.

    With `best_at`, the metric `closeness` is highest at that step.
    """

    def metrics(prediction):  # No mean over batches gives the recall.
        guesses = prediction.predictions.argmax(1)
        recall = {"recall": float(guesses[prediction.label_ids == 1].mean())}
        return recall | (
            {"closeness": -abs(trainer.state.global_step - best_at)} if best_at else {}
        )

    model = network(seed, dropout)
    stopping = [transformers.EarlyStoppingCallback(patience)] if patience else []
    trainer = kind(
        model,
        arguments(transformers.TrainingArguments, folder, batch, **settings),
        train_dataset=Stream() if stream else Rows(),
        eval_dataset=held_out or Rows(22, seed=1, flipped=bool(patience)),
        compute_metrics=metrics,
        callbacks=[Faults(dies_at), *stopping, *callbacks],
        optimizers=optimizers(model),
    )
    if scaler:  # Trainer itself makes one only for a GPU.
        accelerator = trainer.accelerator
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scaler)
        accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"
    gradnet.transformers.distribute(trainer, **peer)
    if evaluates_first:
        trainer.evaluate()
    for _ in range(trainings):
        output = trainer.train(resume)
    trainer.save_model()
    more = {"weights": whole(model.layers.state_dict()), "output": output, "state": trainer.state}
    return model.report(log=trainer.state.log_history, **more)


def letters():
    """A tokenizer."""
    words = {word: n for n, word in enumerate(["<pad>", "</s>", *"abcdefghij"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>"
    )


def tiny_llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=12,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config)


def fine_tune(folder, batch, resume=None, **settings):
    """LoRA on a tiny language model, whose rows differ in length."""
    texts = [" ".join(("abcdefghij" * 3)[n % 7 :][: 2 + n * n % 13]) for n in range(70)]
    trainer = trl.SFTTrainer(
        tiny_llama(),
        arguments(trl.SFTConfig, folder, batch, bf16=False, **settings),
        train_dataset=datasets.Dataset.from_dict({"text": texts[:52]}),
        eval_dataset=datasets.Dataset.from_dict({"text": texts[52:]}),
        processing_class=letters(),
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM"),
    )
    gradnet.transformers.distribute(trainer)
    trainer.train(resume)
    trainer.save_model()
    weights = whole(peft.get_peft_model_state_dict(trainer.model))
    return {"weights": weights, "log": trainer.state.log_history}
