"""The UTL trainer: `--trainer UTL`, configured by the keys under TRAINER.UTL.

Unknown Text Learning (Ma, Wang, Cao, Hu and Han, ICCV 2025). docs/method.md has the equations.

A trainer only runs Dassl's loop. The model and the loss are in utl/methods/utl.py, which
`utl bench` and `utl fit` use too:

    UTL.__init__        the parameters: closed context, open context, weights of the unknown words
    UTL.unknown_tokens  the unknown words, as combinations of a PCA basis (U²WO)
    UTL.text_features   the prompts of both contexts, encoded by the text tower
    UTL.loss            (1 - λ) L_open + λ L_closed, with unknown label smoothing (ULS)
    UTL.head            the logits and the score at test time

To edit them, copy the whole model under a new name. It gets its own config keys and table row:

    utl new my-idea --from utl
    utl dassl train.py --trainer my_idea.py ...

For a small change, subclass the model in a checkout's copy of this file, set `method`, and import
the file in train.py:

    from utl.methods.utl import UTL as UTLModel


    class RegularizedUTL(UTLModel):
        def loss(self, batch):
            # batch.features is [batch_size, dim], and batch.labels is [batch_size].
            return super().loss(batch) + self.open_ctx.square().sum()


    @api.register_trainer
    class UTL(OpenTrainer):
        method = RegularizedUTL

To change the loop or the backbone, override Dassl's hooks or `load_backbone` in the trainer.
docs/own-method.md has more examples.
"""

from utl_dassl import api

from .open_trainer import OpenTrainer


@api.register_trainer
class UTL(OpenTrainer):
    method = api.get_method("utl")  # utl.methods.utl.UTL
