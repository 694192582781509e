"""The operations that the tracer knows, by what they do with an operand."""

# These stand for the edges of control flow, and for any step of a backward pass.
PASS = "<pass>"
CONTROL = "<control>"
SCAN_IN = "<in>"
SCAN_OUT = "<out>"
RETURN = "<return>"
BACKWARD = "<backward>"

# These run their one inner program on their operands as they are.
CUSTOM_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call"}
CALLS = {
    *("jit", "pjit", "call", "closed_call", "core_call", "eval_jaxpr", "composite"),
    *("remat2", "checkpoint", "custom_vmap_call", "custom_partitioning"),
}
# Each result of these is the operand at the same position.
IDENTITIES = {"optimization_barrier", "device_put", "shard_alike"}
# These make or read a mutable array, and write to the one that is their first operand.
READS = {"new_ref", "get", "freeze"}
WRITES = {"swap", "addupdate"}
# Printing is no use of an array, and noise is no input of the model, though its key may be.
IGNORED = {"debug_print", "debug_callback", "inspect_sharding", "random_bits"}
WITHOUT_GRADIENT = {"stop_gradient", "sign", "floor", "ceil", "round"}

CONVOLUTION = "conv_general_dilated"
PRODUCTS = {"dot_general", "ragged_dot_general", "scaled_dot", CONVOLUTION}

# These keep each axis in its place, though its length may change.
IN_PLACE = {
    *(PASS, "convert_element_type", "reduce_precision", "copy", "stop_gradient", "name", "stage"),
    *("neg", "conj", "real", "imag", "rev", "tile", "pad"),
    *("sharding_constraint", "layout_constraint", "reshard", "mesh_cast", "pvary", "preduced"),
    *("reduced_vary_cast", "reduced_vary_cast_p", "vary_unreduced_cast", "unreduced_psum"),
    *("ppermute", "all_to_all", "psum", "psum_invariant"),
}
RESHAPES = {"reshape", "squeeze", "broadcast_in_dim", "transpose"}
MOVES = IN_PLACE | RESHAPES
SLICES = {"slice", "split", "unstack"}
INDEXING = {"gather", "dynamic_slice"}
ALL_GATHERS = {"all_gather", "all_gather_invariant", "all_gather_reduced"}
SCATTERS = {"scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}
JOINS = {"concatenate", "stack", "select_n", "dynamic_update_slice", *SCATTERS}

SUMS = {"add", "add_any"}
SCALINGS = {"mul", "div"}
AFFINE = {*SUMS, *SCALINGS, "sub", "complex"}
ELEMENTWISE = {
    *(*AFFINE, "rem", "max", "min", "clamp", "nextafter", "one_minus_square"),
    *("abs", "sign", "floor", "ceil", "round", "sqrt", "rsqrt", "cbrt", "square", "pow"),
    *("integer_pow", "exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "erf_inv"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2", "asinh"),
    *("acosh", "atanh", "lgamma", "digamma", "polygamma", "igamma", "igammac", "zeta"),
    *("bessel_i0e", "bessel_i1e", "regularized_incomplete_beta", "and", "or", "xor", "not"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic"),
}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to", "is_finite"}

# Each entry of these results comes from many of the operand's. The first kind removes axes.
REDUCTIONS = {
    *("reduce", "reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and"),
    *("reduce_or", "argmax", "argmin"),
}
ALONG_AN_AXIS = {
    *("sort", "top_k", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "pmax", "pmin"),
    *("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min"),
}
