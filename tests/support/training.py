"""Short training runs, and what the tests of sparse training look at."""

import torch
import transformers as tf

from hf_sparse.nn.slots import weight_slots

TOKENS = torch.arange(3, 63).view(4, 15)


def weights_of(model):
    """The base model's matrices, dense, by the names that they have without an adapter."""
    slots = ((name, slot) for name, slot in weight_slots(model).items() if "lora_" not in name)
    return {
        name.removeprefix("base_model.model.").replace(
            ".base_layer", ""
        ): slot.weight.detach().clone()
        for name, slot in slots
    }


def pruned_among(weights):
    pruned = {name: own for name, own in weights.items() if (own == 0).float().mean() > 0.3}
    assert len(pruned) >= 8
    return pruned


def assert_same_zeros(model, before):
    now = weights_of(model)
    assert [n for n, own in before.items() if not torch.equal(own == 0, now[n] == 0)] == []


def train(model, optimizer=None, steps=2):
    learning = [own for own in model.parameters() if own.requires_grad]
    optimizer = optimizer or torch.optim.AdamW(learning, 1e-2, weight_decay=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    return model


def trainer_for(model, folder, **more):
    arguments = tf.TrainingArguments(
        str(folder), max_steps=4, save_steps=2, learning_rate=1e-2, weight_decay=0.1,
        per_device_train_batch_size=2, use_cpu=True, report_to=[], disable_tqdm=True, **more,
    )  # fmt: skip
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    return tf.Trainer(model, arguments, train_dataset=rows)
