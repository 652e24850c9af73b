"""The in-place methods that PyTorch also has as functions, or under a second name."""

from distrt._ops.creation.filled import fill_, zero_
from distrt._ops.elementwise import ElementwiseMethods
from distrt._ops.indexing.subscripts import index_put_
from distrt._ops.shaping import ShapingMethods

__all__ = [
    "abs_",
    "acos_",
    "acosh_",
    "arccos_",
    "arccosh_",
    "arcsin_",
    "arcsinh_",
    "arctan_",
    "arctanh_",
    "asin_",
    "asinh_",
    "atan_",
    "atanh_",
    "ceil_",
    "clamp_",
    "clamp_max_",
    "clamp_min_",
    "clip_",
    "cos_",
    "cosh_",
    "deg2rad_",
    "erf_",
    "erfc_",
    "exp2_",
    "exp_",
    "expm1_",
    "fill_",
    "fix_",
    "floor_",
    "frac_",
    "index_put_",
    "log1p_",
    "log2_",
    "log10_",
    "log_",
    "logit_",
    "nan_to_num_",
    "neg_",
    "negative_",
    "rad2deg_",
    "reciprocal_",
    "round_",
    "rsqrt_",
    "sigmoid_",
    "sin_",
    "sinh_",
    "sqrt_",
    "square_",
    "tan_",
    "tanh_",
    "trunc_",
    "xlogy_",
    "zero_",
]

abs_ = ElementwiseMethods.abs_
acos_ = arccos_ = ElementwiseMethods.acos_
acosh_ = arccosh_ = ElementwiseMethods.acosh_
arcsin_ = asin_ = ElementwiseMethods.asin_
arcsinh_ = asinh_ = ElementwiseMethods.asinh_
arctan_ = atan_ = ElementwiseMethods.atan_
arctanh_ = atanh_ = ElementwiseMethods.atanh_
ceil_ = ElementwiseMethods.ceil_
clamp_ = ElementwiseMethods.clamp_
clamp_max_ = ElementwiseMethods.clamp_max_
clamp_min_ = ElementwiseMethods.clamp_min_
clip_ = ElementwiseMethods.clip_
cos_ = ElementwiseMethods.cos_
cosh_ = ElementwiseMethods.cosh_
deg2rad_ = ElementwiseMethods.deg2rad_
erf_ = ElementwiseMethods.erf_
erfc_ = ElementwiseMethods.erfc_
exp2_ = ElementwiseMethods.exp2_
exp_ = ElementwiseMethods.exp_
expm1_ = ElementwiseMethods.expm1_
floor_ = ElementwiseMethods.floor_
frac_ = ElementwiseMethods.frac_
log10_ = ElementwiseMethods.log10_
log1p_ = ElementwiseMethods.log1p_
log2_ = ElementwiseMethods.log2_
log_ = ElementwiseMethods.log_
logit_ = ElementwiseMethods.logit_
nan_to_num_ = ElementwiseMethods.nan_to_num_
neg_ = ElementwiseMethods.neg_
negative_ = ElementwiseMethods.negative_
rad2deg_ = ElementwiseMethods.rad2deg_
reciprocal_ = ElementwiseMethods.reciprocal_
round_ = ElementwiseMethods.round_
rsqrt_ = ElementwiseMethods.rsqrt_
sigmoid_ = ElementwiseMethods.sigmoid_
sin_ = ElementwiseMethods.sin_
sinh_ = ElementwiseMethods.sinh_
sqrt_ = ElementwiseMethods.sqrt_
square_ = ElementwiseMethods.square_
tan_ = ElementwiseMethods.tan_
tanh_ = ElementwiseMethods.tanh_
fix_ = trunc_ = ElementwiseMethods.trunc_
xlogy_ = ElementwiseMethods.xlogy_


class SynonymMethods:
    absolute_ = ElementwiseMethods.abs_
    arccos_ = ElementwiseMethods.acos_
    arccosh_ = ElementwiseMethods.acosh_
    arcsin_ = ElementwiseMethods.asin_
    arcsinh_ = ElementwiseMethods.asinh_
    arctan_ = ElementwiseMethods.atan_
    arctan2_ = ElementwiseMethods.atan2_
    arctanh_ = ElementwiseMethods.atanh_
    fix_ = ElementwiseMethods.trunc_
    greater_ = ElementwiseMethods.gt_
    greater_equal_ = ElementwiseMethods.ge_
    less_ = ElementwiseMethods.lt_
    less_equal_ = ElementwiseMethods.le_
    not_equal_ = ElementwiseMethods.ne_
    sgn_ = ElementwiseMethods.sign_
    swapaxes_ = swapdims_ = ShapingMethods.transpose_
