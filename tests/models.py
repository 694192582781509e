"""Small real models in each framework."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

VOCABULARY, WIDTH, HEADS, LENGTH = 11, 8, 2, 6


class LinenBlock(nn.Module):
    use_bias: bool

    @nn.compact
    def __call__(self, x, _=None):
        attend = nn.MultiHeadDotProductAttention(HEADS, use_bias=self.use_bias, name="attention")
        x += attend(nn.RMSNorm()(x))
        hidden = nn.gelu(nn.Dense(2 * WIDTH, use_bias=self.use_bias, name="up")(x))
        return x + nn.Dense(WIDTH, use_bias=self.use_bias, name="down")(hidden), None


class LinenTransformer(nn.Module):
    scan: bool = False
    use_bias: bool = True

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        x += self.param("pos_embedding", nn.initializers.normal(), (1, LENGTH, WIDTH))
        block = LinenBlock
        if self.scan:
            block = nn.scan(
                block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
            )
        x, _ = block(self.use_bias, name="body")(x, None)
        return nn.Dense(VOCABULARY, name="lm_head")(nn.LayerNorm()(x))


class LinenConvBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = nn.Conv(4, (3, 3), name="biased")(x)
        return nn.LayerNorm()(nn.Conv(4, (3, 3), use_bias=False, name="bare")(x)), None


class LinenConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (3, 3), use_bias=False, name="stem")(x)
        stack = nn.scan(
            LinenConvBlock, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
        )
        x, _ = stack(name="body")(x, None)
        x = nn.Conv(5, (3,), use_bias=False)(nn.Conv(4, (3,))(x.mean(1)))
        return nn.Dense(10, name="classifier")(x.mean(1))


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return x + self.up(nnx.gelu(self.attention(self.norm(x))))


class NnxTransformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.conv = nnx.Conv(WIDTH, WIDTH, (3,), rngs=rngs)
        self.block = NnxBlock(rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.block(self.conv(self.embed(tokens))))


class EquinoxTransformer(eqx.Module):
    tokens: eqx.nn.Embedding
    mix: eqx.nn.Conv1d
    whole: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 5)
        self.tokens = eqx.nn.Embedding(VOCABULARY, WIDTH, key=keys[0])
        self.mix = eqx.nn.Conv1d(WIDTH, WIDTH, 3, padding=1, key=keys[1])
        self.whole = eqx.nn.LayerNorm((LENGTH, WIDTH))
        self.attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=keys[2])
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 16, 1, key=keys[3])
        self.head = eqx.nn.Linear(WIDTH, VOCABULARY, key=keys[4])

    def __call__(self, tokens):
        x = self.whole(self.mix(jax.vmap(self.tokens)(tokens).T).T)
        x += self.attention(x, x, x)
        return jax.vmap(self.head)(x + jax.vmap(self.mlp)(x))


def tokens():
    return jax.random.randint(jax.random.key(0), (16, LENGTH), 0, VOCABULARY, jnp.int32)
