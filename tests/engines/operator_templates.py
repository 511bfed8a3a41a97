"""The expressions that `test_random_programs` composes. `ProgramGenerator` has one method for each field in braces.

A field has the same value wherever it occurs in one template. A numeric suffix, as in `{dim2}`, draws another value.
"""


def split_templates(text):
    return [template.strip() for line in text.strip().splitlines() for template in line.split(";")]


UNARY_METHODS = """
    abs neg floor ceil trunc round frac sign sgn sqrt rsqrt reciprocal square sin cos exp expm1 log log1p erf sigmoid
    tanh asinh relu logical_not bitwise_not
"""
BINARY_METHODS = (
    "add sub mul div true_divide floor_divide pow lt le gt ge eq ne bitwise_and bitwise_or clamp_min clamp_max"
)
ACTIVATIONS = (
    "relu relu6 selu silu mish gelu hardswish hardsigmoid logsigmoid softsign tanhshrink softshrink hardshrink"
)

ELEMENTWISE = [
    *(f"{{x}}.{method}{{in_place}}()" for method in UNARY_METHODS.split()),
    *(f"{{x}}.{method}{{in_place}}({{operand}})" for method in BINARY_METHODS.split()),
    *(f"F.{activation}({{x}})" for activation in ACTIVATIONS.split()),
    *split_templates("""
        {x}.add{in_place}({operand}, alpha={scalar2}); {x}.sub{in_place}({operand}, alpha={scalar2})
        th.rsub({x}, {operand}, alpha={scalar2}); {scalar} - {x}; {scalar} / {x}; {scalar} ** {x}
        {x}.div{in_place}({operand}, rounding_mode="floor"); {x}.div{in_place}({operand}, rounding_mode="trunc")
        {x} % {operand}; {x}.round(decimals=1); {x}.isnan(); {x}.isinf(); {x}.isfinite(); {x}.nan_to_num(1, 2, -3)
        {x}.maximum({y}); {x}.minimum({y}); th.max({x}, {y}); th.min({x}, {y}); {x}.fmax({y}); {x}.copysign({y})
        {x}.clamp{in_place}({scalar}, {scalar2}); {x}.clamp{in_place}({y}, {y2}); {x}.clamp{in_place}(max={operand})
        {x}.logical_and{in_place}({y}); {x}.logical_or{in_place}({y}); {x}.logical_xor({y})
        {mask} & {operand}; {mask} | {operand}; {mask} ^ {mask2}; ~{mask}; {mask} + {mask2}; {mask} * {operand}
        th.where({mask}, {x}, {operand}); th.where({mask}, {scalar}, {scalar2})
        {x}.masked_fill{in_place}({mask}, {scalar}); {x}.masked_fill{in_place}({mask}, {scalar_tensor})
        {x}.addcmul{in_place}({y}, {y2}, value={scalar}); {x}.addcdiv{in_place}({y}, {y2}, value={scalar})
        {x}.lerp{in_place}({y}, {finite}); {x}.logaddexp({y}); {x}.xlogy({y}); {x}.heaviside({y}); {x}.logit(0.125)
        F.leaky_relu({x}, {finite}, {flag}); F.elu({x}, {finite}, {flag}); F.celu({x}, {finite}, {flag})
        F.threshold({x}, {finite}, {finite2}, {flag}); F.hardtanh({x}, -0.5, 1.5, {flag}); F.silu({x}, True)
        F.softplus({x}, {finite}, {finite2}); F.gelu({x}, approximate="tanh"); F.glu({x}, {dim})
        F.prelu({x}, {scalar_tensor}); th.isclose({x}, {y}); F.hardtanh({x}, {finite}, {finite2}); {x}.clip({y})
        {x}.log2(); {x}.exp2(); {x}.deg2rad(); {x}.isposinf(); {x}.isneginf(); {x}.sinc(); {x}.ldexp({y})
        {x}.logit(); {x}.logaddexp2({y}); {x}.lerp({peer}, {peer2}); th.special.entr({x}); th.special.ndtr({x})
        th.special.xlog1py({x}, {y}); {x}.nan_to_num(); F.rrelu({x}); F.softshrink({x}, {finite})
    """),
]
CONVERSIONS = split_templates("""
    {x}.to({dtype}); {x}.float(); {x}.long(); {x}.bool(); {x}.type_as({y}); {x}.to({dtype}, copy=True)
    {x}.view({dtype}); th.zeros_like({x}, dtype={dtype}); th.full_like({x}, {scalar}); {x}.new_ones({x}.shape)
    th.tensor([{scalar_tensor}, {scalar}, {x}.sum()]); th.as_tensor([[{x}.max()], [{scalar}]], dtype={dtype})
    {x}.new_tensor(({scalar_tensor}, {scalar})); th.Tensor([{x}.sum(), {scalar}]); th.as_tensor({x}, dtype={dtype})
""")
IDENTITIES = split_templates("""
    {x} * 1; {x} ** 1; {x} + 0; {x} / 1; +{x}; {x}.clone(); {x}.contiguous(); {x}.detach(); {x}.data; {x}[...]
    {x}.to({x}.dtype); th.cat([{x}]); {x}.unsqueeze(0).sum(0); {x}.unsqueeze(-1).amax(-1); F.dropout({x}, 0.0)
""")
VIEWS = split_templates("""
    {x}[{slices}]; {x}[{slices}]; {x}[{slices}]; {x}.select({dim}, {position}); {x}.narrow({dim}, {position}, 1)
    {x}.transpose{in_place}({dim}, {dim2}); {x}.t{in_place}(); {x}.mT; {x}.permute({permutation})
    {x}.movedim({dim}, {dim2}); {x}.unsqueeze{in_place}({dim}); {x}.squeeze{in_place}(); {x}.squeeze({dim})
    {x}.expand({size}, *{x}.shape); {x}.unsqueeze(-1).expand(*{x}.shape, {size}); {x}.expand_as({y})
    {x}.reshape({reshaped}); {x}.view({reshaped}); {x}.flatten(); {x}.flatten({dim}); {x}.unflatten({dim}, (-1, 1))
    {x}.unbind({dim})[{position}]; {x}.split({size}, {dim})[-1]; {x}.chunk(2, {dim})[0]
    {x}.split([1, {x}.shape[{dim}] - 1], {dim})[1]; {x}.tensor_split({index}.flatten()[:1], {dim})[0].sum()
    {x}.diagonal({offset}, {dim}, {dim2}); {x}.unfold({dim}, 2, 1); {x}.unfold({dim}, {size}, {size2})
    {x}.as_strided((2,), (1,)); {x}.narrow({dim}, 0, 0)
""")
MUTATIONS = split_templates("""
    {x}.copy_({y}); {x}.fill_({scalar}); {x}.fill_({scalar_tensor}); {x}.zero_(); {x}.mul_({operand}); {x}.add_({y})
    {x}.detach().add_({operand}); {x}.data.mul_({operand}); {x}[{slices}].add_({scalar}); {x}.view(-1).neg_()
    set_item({x}, np.s_[{slices}], {scalar}); set_item({x}, ..., {y}); set_item({x}, {mask}, {scalar})
    th.add({x}, {operand}, out={y2}); th.mul({x}, {operand}, out={x}); th.neg({x}, out={x}.new_empty(0))
    th.sum({x}, {dim}, out=th.empty(0, dtype={dtype})); th.empty_like({x}, dtype={dtype}).copy_({y})
    {x}.add_({x}.transpose({dim}, {dim2})); {x}[..., 1:].add_({x}[..., :-1]); {x}.fill_diagonal_({scalar})
""")
REDUCTIONS = split_templates("""
    {x}.sum(); {x}.sum({dims}, {flag}); {x}.sum({dims}, {flag}, dtype={dtype}); {x}.sum(dtype={dtype})
    {x}.mean(); {x}.mean({dims}, {flag}); {x}.mean({dims}, dtype={dtype}); {x}.nansum({dims}); {x}.nanmean({dims})
    {x}.amax({dims}, {flag}); {x}.amin({dims}, {flag}); {x}.max(); {x}.min(); {x}.aminmax(dim={dim})[{flag}]
    {x}.max({dim}, {flag})[{flag2}]; {x}.min({dim}, {flag})[{flag2}]; {x}.argmax({dim}, {flag}); {x}.argmax()
    {x}.argmin({dim}, {flag}); {x}.argmin(keepdim={flag}); {x}.any(); {x}.all(); {x}.count_nonzero({dim})
    {x}.any({dims}, {flag}); {x}.all({dims}, {flag}); {x}.logsumexp({dims}, {flag}); {x}.cumsum({dim})
    {x}.var({dims}, correction={finite}, keepdim={flag}); {x}.std({dims}, {flag}, {flag2}); {x}.var(); {x}.std()
    th.var_mean({x}, {dims})[{flag}]; th.std_mean({x}, {dims})[{flag}]; {x}.norm({finite}, {dims}, {flag})
    {x}.norm(inf, {dims}); {x}.norm()
    {x}.dist({y}); F.normalize({x}, dim={dim}); F.cosine_similarity({x}, {y}, {dim}); {x}.trace()
    {x}.softmax({dim}); {x}.log_softmax({dim}); {x}.softmax({dim}, {dtype}); F.softmin({x}, {dim})
""")
INDEXING = split_templates("""
    {x}.gather({dim}, {index}); {x}.gather({dim}, {index}[{slices}]); {x}.take_along_dim({index}, {dim})
    {x}.scatter{in_place}({dim}, {index}, {scalar}); {x}.scatter{in_place}({dim}, {index}, {peer})
    {x}.scatter({dim}, {index}, {scalar}, reduce="add"); {x}.scatter_add{in_place}({dim}, {index}, {peer})
    {x}.scatter_add({dim}, th.cat([{index}] * 2, {dim}), th.cat([{peer}, {x}], {dim}))
    {x}[th.arange(len({x})), {columns}]; {x}[th.arange(len({x})), {mask}[..., 0]]; {x}[{mask}]; {x}[..., [0, -1]]
    {x}.index_put{in_place}((th.arange(len({x})), {columns}), {peer}[:, 0], {flag})
    set_item({x}, (th.arange(len({x})), {columns}), {scalar}); {x}[:, [{columns}[0]]]
    {x}.index_select({dim}, {index}.flatten()); {x}.index_fill({dim}, {index}.flatten(), {scalar})
    F.one_hot({index}, {x}.shape[{dim}] + {size}); F.one_hot({columns} + 20, 40).float() @ {wide_weight}
    th.cat([{x}, {peer}, {x}], {dim}); th.cat([{x}, {y}], {dim}); th.stack([{x}, {peer}], {dim})
    th.cat([{x}.narrow({dim}, 0, 0), {x}], {dim}); {x}.repeat(2, *[1] * {x}.ndim); {x}.repeat_interleave(2, {dim})
    {x}.flip({dim}); {x}.roll({offset}, {dim}); {x}.tril{in_place}({offset}); {x}.triu({offset})
    {x}.diag_embed({offset}); F.pad({x}, ({offset}, {size}), value={scalar})
    {x}.select_scatter({peer}.select({dim}, 0), {dim}, {position})
""")
LAYERS = split_templates("""
    F.linear({x}, {weight}); F.linear({x}, {weight}, {weight}[:, 0]); F.linear({x}, {weight}, {scalar_tensor})
    {x} @ {peer}.mT; {x}.mT @ {peer}; {x} @ {vector}; {weight} @ {x}.mT; th.outer({x}.flatten()[:5], {vector})
    th.addmm({y}[..., :1], {x}, {weight}.t(), beta={finite}, alpha={finite2}); th.einsum("...i,...i", {x}, {y})
    {x}.addmm{in_place}({peer}, th.outer({vector}, {vector}), beta={finite}, alpha={finite2})
    F.layer_norm({x}, {x}.shape[-1:], {optional_vector}, {optional_vector2}, 0.25)
    F.layer_norm({x}, {x}.shape[-2:], eps=0.25); F.rms_norm({x}, {x}.shape[-1:], {optional_vector}, 0.25)
    F.group_norm({x}, 1, {optional_vector}, {optional_vector2}, 0.25)
    F.batch_norm({x}, None, None, {optional_vector}, {optional_vector2}, True, eps=0.25)
    F.batch_norm({x}, {vector}.detach(), {vector2}.detach().abs(), training={flag}, eps=0.25)
    F.mse_loss({x}, {peer}, reduction={reduction}); F.l1_loss({x}, {peer}, reduction={reduction})
    F.huber_loss({x}, {peer}, {reduction}, {finite})
    F.smooth_l1_loss({x}, {peer}, reduction={reduction}, beta={finite})
    F.binary_cross_entropy_with_logits({x}, {peer}, reduction={reduction}, pos_weight={optional_vector})
    F.binary_cross_entropy({x}.sigmoid(), {peer}.sigmoid(), reduction={reduction})
    F.kl_div({x}, {peer}, reduction={reduction}, log_target={flag})
    F.cross_entropy({x}, {columns}, {optional_vector}, reduction={reduction}, label_smoothing=0.25 * {flag})
    F.nll_loss({x}, {columns}, ignore_index={offset}, reduction={reduction})
    F.soft_margin_loss({x}, {peer}, reduction={reduction}); F.gaussian_nll_loss({x}, {peer}, {peer2}.exp())
    F.margin_ranking_loss({x}, {peer}, {peer2}, {finite}); F.pairwise_distance({x}, {y}); F.poisson_nll_loss({x}, {y})
    th.addmv({scalar_tensor}, {x}, {vector}, beta={finite}, alpha={finite2}); F.instance_norm({x}, eps=0.25)
    th.addr({scalar_tensor}, {vector}, {vector2}, beta={finite}, alpha={finite2}); {x}.renorm(2, {dim}, 1.5)
    th.distributions.Categorical(logits={x}, validate_args=False).entropy()
    th.distributions.Normal({x}, {y}.exp(), validate_args=False).log_prob({y2})
    quantile_huber_loss({x}, {y}); quantile_huber_loss({y}, {x})
""")
# Degenerate distributions, whose samples do not depend on the generator.
NOISE = split_templates("""
    th.bernoulli({mask}.float()); {x}.bernoulli_({flag}); {x}.bernoulli_({mask}.float()); {x}.bernoulli({flag})
    {x}.normal_({finite}, 0); {x}.uniform_({finite}, {finite}); {x} + 0 * th.randn_like({x}); th.rand_like({x}) < 1
    th.multinomial(F.one_hot({columns}.abs(), 40).float(), 1, {flag})
""")
TEMPLATE_GROUPS = [ELEMENTWISE, CONVERSIONS, IDENTITIES, VIEWS, MUTATIONS, REDUCTIONS, INDEXING, LAYERS, NOISE]
GROUP_WEIGHTS = [10, 2, 2, 6, 2, 4, 3, 3, 0.5]
