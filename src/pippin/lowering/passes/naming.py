"""Names each variable after the module and op that make it."""

from pippin.package.names import Names
from pippin.package.program import Function


def name_variables(function: Function) -> None:
    features = {*function.inputs, *function.block.outputs}
    names = Names(feature.name for feature in features)
    for operation in function.block.walk():
        stem = f"{operation.origin.module}_{operation.type}".lstrip("_")
        loop_variables = [variable for block in operation.blocks for variable in block.inputs]
        for variable in (*operation.outputs, *loop_variables):
            if variable not in features:
                variable.name = names.claim(stem)
