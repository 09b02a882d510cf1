// Finds an extreme together with its position. Candidates may meet in any order.
#ifndef OF_EXTREMES_GLSL
#define OF_EXTREMES_GLSL

#include "maths.glsl"

#define OF_NOWHERE 0xffffffffu

struct of_extreme {
    of_real value;
    uint position;
};

of_extreme of_no_extreme(bool seeks_max) {
    return of_extreme(seeks_max ? of_lowest() : of_highest(), OF_NOWHERE);
}

// NaN beats every number, and of equals the first wins. Pooling wants the last NaN instead.
of_extreme of_better(of_extreme a, of_extreme b, bool seeks_max, bool last_nan_wins) {
    const bool is_earlier = b.position < a.position;
    bool wins = seeks_max ? of_gt(b.value, a.value) : of_lt(b.value, a.value);
    if (of_eq(a.value, b.value)) wins = is_earlier;
    if (of_isnan(b.value)) wins = !of_isnan(a.value) || is_earlier != last_nan_wins;
    return of_extreme(wins ? b.value : a.value, wins ? b.position : a.position);
}

#endif
