"""Run by the adapters environment: saves the logits of each of its experts in some exports."""

import json
import sys
from pathlib import Path

import adapters
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, T5ForConditionalGeneration

text, sql, *exports = sys.argv[1:]
for export in map(Path, exports):
    tokenizer = AutoTokenizer.from_pretrained(export / "backbone")
    source, target = (torch.tensor([tokenizer(x).input_ids]) for x in (text, sql))
    logits = {}
    for part in json.loads((export / "export.json").read_bytes())["parts"]:
        if part["library"] != "adapters":
            continue
        model = T5ForConditionalGeneration.from_pretrained(export / part["model"])
        adapters.init(model)
        for below in part["over"]:
            model.load_adapter(str(export / below), use_safetensors=True)
        load = model.load_adapter_fusion if part["kind"] == "fusion" else model.load_adapter
        load(str(export / part["path"]), use_safetensors=True, set_active=True)
        logits[part["path"]] = model.eval()(input_ids=source, labels=target).logits[0].detach()
    save_file(logits, export / "logits.safetensors")
