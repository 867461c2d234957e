"""Changes to Tercet and its libraries that last until the process ends."""

import sys
from functools import wraps


def around(owner, name):
    """Decorates `wrapper(original, *arguments)`, which then runs in place of a method or a function."""

    def install(wrapper):
        original = getattr(owner, name)

        @wraps(original)
        def call(*args, **kwargs):
            return wrapper(original, *args, **kwargs)

        replace(owner, name, call)
        return wrapper

    return install


def replace(owner, name, new):
    """Also in every module that has imported the old one by name. Fails if there is nothing of that name."""
    old = getattr(owner, name)
    setattr(owner, name, new)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(("tercet.", "transformers.modeling_utils", "peft.peft_model")):
            vars(module).update({alias: new for alias, value in vars(module).items() if value is old})
