"""A stand-in for a GPU or a TPU, for `SIMULATE=gpu pytest` or `SIMULATE=tpu pytest`.

It is a second backend with one device, and JAX's default. It computes on the CPU, but takes the
platform's branches, and rounds the operands of each float32 product that states no precision. It
cannot show what the real compiler, its kernels or its subnormal numbers do.
"""

import functools

import jax
import jax.extend
import jax.numpy as jnp
from jax.extend.core.primitives import dot_general_p
from jaxlib import xla_client

from optim_transforms import _xla

# The bits after the point in a product's operands: TensorFloat-32's, and bfloat16's.
MANTISSA = {"gpu": 10, "tpu": 7}


def install(platform):
    """Call this before JAX starts its backends."""
    factory = functools.partial(xla_client.make_cpu_client, num_devices=1)
    jax.extend.backend.register_backend_factory("simulated", factory)
    jax.config.update("jax_platforms", "simulated,cpu")

    def take_branch(*arguments, **branches):
        return branches.get(platform, branches["default"])(*arguments)

    bind = dot_general_p.bind

    def product(*operands, precision, **options):
        if precision is None or jax.lax.Precision.DEFAULT in precision:
            operands = [rounded(x, MANTISSA[platform]) for x in operands]
        return bind(*operands, precision=precision, **options)

    replace_on_the_device(jax.lax, "platform_dependent", take_branch)
    replace_on_the_device(_xla, "by_platform", take_branch)
    replace_on_the_device(dot_general_p, "bind", product)


def rounded(x, bits):
    return jax.lax.reduce_precision(x, 8, bits) if x.dtype == jnp.float32 else x


def replace_on_the_device(owner, name, simulated):
    """JAX traces again for each default device, so the two versions share no cache."""
    real = getattr(owner, name)

    def either(*arguments, **options):
        function = real if jax.config.jax_default_device == "cpu" else simulated
        return function(*arguments, **options)

    setattr(owner, name, either)
