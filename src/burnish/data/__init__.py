"""From a user's file or rows to checked rows, their order and their token ids."""

from burnish.data.chat.rendering import Renderer
from burnish.data.holdout import split_holdout
from burnish.data.layouts import PAIRS, PROMPTS, TARGETS, Shape
from burnish.data.loading import open_table
from burnish.data.messages import prompt_text
from burnish.data.order import Order
from burnish.data.sources import absolute_source
from burnish.data.table import Row, Table

__all__ = [
    "PAIRS",
    "PROMPTS",
    "TARGETS",
    "Order",
    "Renderer",
    "Row",
    "Shape",
    "Table",
    "absolute_source",
    "open_table",
    "prompt_text",
    "split_holdout",
]
