"""RoBERTa: its blocks are copies of BERT's."""

from transformers.models.roberta import modeling_roberta as stock

from leanops._convert.families import bert


class RobertaSelfAttention(bert.SelfAttention, stock.RobertaSelfAttention): ...


class RobertaCrossAttention(bert.CrossAttention, stock.RobertaCrossAttention): ...


class RobertaSelfOutput(bert.Output, stock.RobertaSelfOutput): ...


class RobertaIntermediate(bert.Intermediate, stock.RobertaIntermediate): ...


class RobertaOutput(bert.Output, stock.RobertaOutput): ...


class RobertaLayer(bert.Layer, stock.RobertaLayer): ...


RULES = bert.rules_for(
    RobertaSelfAttention, RobertaCrossAttention, RobertaSelfOutput, RobertaIntermediate, RobertaOutput, RobertaLayer
)
