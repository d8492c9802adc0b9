"""A critic for families that transformers gives no token classifier, such as Gemma 4, OLMo and Granite."""

from typing import Any

import torch
from torch import nn
from transformers.modeling_outputs import TokenClassifierOutput


class ValueModel(nn.Module):
    """A causal LM's decoder under a value head. The LM's own forward would scale or cap V as a logit."""

    def __init__(self, language_model: Any) -> None:
        super().__init__()
        self.config = language_model.config
        decoder = language_model.get_decoder()
        self.model = decoder.model if decoder is language_model else decoder  # Llama 4 gives itself
        width = language_model.get_output_embeddings().in_features
        self.score = nn.Linear(width, 1, dtype=language_model.dtype)
        for parameter in self.score.parameters():
            nn.init.zeros_(parameter)

    @property
    def device(self) -> torch.device:
        return self.score.weight.device

    def get_decoder(self) -> nn.Module:
        return self.model

    def forward(self, **inputs: Any) -> TokenClassifierOutput:
        hidden = self.model(**inputs).last_hidden_state  # [1, N, width]
        return TokenClassifierOutput(logits=self.score(hidden))
