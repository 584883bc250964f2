"""Fine-tune LoRA adapters on every layer of a tiny vision-language model, with four faults."""

import random
import tempfile

import torch
import transformers
from peft import LoraConfig, get_peft_model

IMAGE = 3


def make_example(words):
    tokens = torch.cat([torch.full((64,), IMAGE), torch.randint(4, 2000, (words,))])
    return {"input_ids": tokens, "labels": tokens, "pixel_values": PICTURE}


class SamplingTrainer(transformers.Trainer):
    samples = ()

    def prediction_step(self, *args, **kwargs):
        loss, outputs, labels = super().prediction_step(*args, **kwargs)
        logits = outputs[0] if isinstance(outputs, tuple) else outputs
        self.samples = [*self.samples[-2:], logits]
        return loss, logits, labels


class AdapterHistory(transformers.TrainerCallback):
    def __init__(self):
        self.copies = []

    def on_log(self, args, state, control, model=None, logs=None, **kwargs):
        if "loss" in logs:
            trained = [(n, p) for n, p in model.named_parameters() if p.requires_grad]
            self.copies.append({name: weight.detach().clone() for name, weight in trained})


transformers.set_seed(0)
PICTURE = torch.randn(3, 64, 64)
small = {"num_hidden_layers": 2, "num_attention_heads": 2}
config = transformers.LlavaConfig(
    vision_config=transformers.CLIPVisionConfig(
        hidden_size=64, intermediate_size=512, image_size=64, patch_size=8, **small
    ),
    text_config=transformers.LlamaConfig(
        vocab_size=2000, hidden_size=32, intermediate_size=64, **small
    ),
    image_token_index=IMAGE,
    vision_feature_layer=-1,
)
model = transformers.LlavaForConditionalGeneration(config)
linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
history = AdapterHistory()

with tempfile.TemporaryDirectory() as output_dir:
    args = transformers.TrainingArguments(
        output_dir=output_dir,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        logging_steps=50,
        eval_steps=80,
        save_strategy="no",
        report_to="none",
        remove_unused_columns=False,
        label_names=["labels"],
        disable_tqdm=True,
        use_cpu=True,
    )
    args.eval_strategy = args.evaluation_strategy = args.logging_strategy
    SamplingTrainer(
        model=get_peft_model(model, LoraConfig(r=8, target_modules=linear[:-1])),
        args=args,
        train_dataset=[make_example(random.randint(10, 40)) for _ in range(209)]
        + [make_example(1200)],
        eval_dataset=[make_example(30) for _ in range(24)],
        compute_metrics=lambda prediction: {},
        callbacks=[history],
    ).train()
