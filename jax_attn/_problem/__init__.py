"""Describes an attention call. Its basic types are imported from here; operands and options from their modules."""

from jax_attn._problem.config import Config
from jax_attn._problem.device_group import MeshAxes
from jax_attn._problem.layout import Layout
from jax_attn._problem.operands import Arrays, Avals, Operand, Shaped, Shapes
from jax_attn._problem.option import Option
from jax_attn._problem.passes import Pass, Runner, Signature
from jax_attn._problem.problem import Problem, Target
from jax_attn._problem.shapes import CallShape
from jax_attn._problem.tuning import Settings
