"""How each operator treats an operand whose length depends on the data. See `padding.py`.

An operator with no rule here refuses such an operand. Importing a module registers its rules.
"""

from hwexport.frontend.padded_rules import indexing, shapes, values  # noqa: F401
