"""A recurrent language model, a GRU, which decodes with its state.

`scan` runs the cell along each row, and starts it afresh at each packed example. The decoder runs
the same cell once for each new token. The units and the vocabulary are split over `model`.
"""

import sys
import tempfile

import mtf_lib
from mtf_lib import mtf, parts

UNITS, WIDTH = mtf.Dimension("units", 64), mtf.Dimension("d_model", 16)


class GRU(mtf_lib.TextModel):
    def cell(self, state, token):
        table = mtf_lib.weight(token.mesh, "embedding", [self.vocab, WIDTH], mtf_lib.Normal(1.0))
        x = mtf.gather(table, token, self.vocab)

        def gate(name, state):
            state = mtf.rename_dimension(state, "units", "_all_units")
            from_input = mtf_lib.linear(x, f"{name}/input", [WIDTH], [UNITS], use_bias=True)
            return from_input + mtf_lib.linear(state, f"{name}/state", [state.shape[-1]], [UNITS])

        keep, reset = mtf.sigmoid(gate("keep", state)), mtf.sigmoid(gate("reset", state))
        state = keep * state + (-keep + 1) * mtf.tanh(gate("new", reset * state))
        return state, state

    def read(self, ids, segment):
        first = mtf.zeros(ids.mesh, [ids.shape[0], UNITS])
        return mtf_lib.scan(self.cell, first, ids, "length", segment=segment)

    def logits(self, state):
        state = mtf.rename_dimension(state, "units", "_all_units")
        return mtf_lib.linear(state, "output", [state.shape[-1]], [self.vocab], use_bias=True)

    def predict(self, ids, context):
        _, states = self.read(ids, context.tokens.segment)
        return self.logits(states)

    def make_decoder(self):
        return GRUDecoder(self)


class GRUDecoder(mtf_lib.Decoder):
    def __init__(self, model):
        self.model = model

    def prefill(self, prompts):
        state, _ = self.model.read(prompts.ids, prompts.tokens.segment)
        return self.model.logits(state), (state,)

    def step(self, token, generated, state):
        state, _ = self.model.cell(state[0], token)
        return self.model.logits(state), (state,)


if __name__ == "__main__":
    folder = sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp()
    model = GRU(vocab_size=258, max_length=32)
    update = parts.Update(parts.AdamW(), parts.Schedule("constant", 0.02))
    layout = "batch:batch,units:model,vocab:model"
    with mtf_lib.Trainer(model, folder, "batch:2,model:2", layout, update=update) as trainer:
        trainer.train({"text": ["red is warm", "blue is cold", "green is mild"] * 4}, steps=100)
        print(trainer.sample(["red", "blue is", "g"], temperature=0))
