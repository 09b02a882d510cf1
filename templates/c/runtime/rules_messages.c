/* It uses no printf, which on small systems is large, takes a heap and may lack floats. */
#include <stdarg.h>

#include "rules.h"

enum { SHOWN_DIGITS = 15, MOST_DIGITS = 768 /* of any double, written out in full */ };

static void put(of_call *call, int letter) {
    char *end = call->message;
    while (*end) end++;
    if (end + 1 < call->message + sizeof call->message) end[0] = (char)letter, end[1] = '\0';
}

static void say(of_call *call, const char *text) {
    while (*text) put(call, *text++);
}

/* Digits are held lowest first. Returns how many there are after multiplying and adding. */
static int scale(uint8_t *digits, int count, unsigned factor, unsigned carry) {
    int i = 0;
    for (; i < count || carry; i++, carry /= 10) {
        if (i < count) carry += digits[i] * factor;
        digits[i] = (uint8_t)(carry % 10);
    }
    return i;
}

static int digits_of(uint8_t *digits, uint64_t value) {
    int count = 1;
    digits[0] = 0;
    for (int i = 0; i < 64; i++, value <<= 1)
        count = scale(digits, count, 2, (unsigned)(value >> 63));
    return count;
}

static void say_integer(of_call *call, int64_t value) {
    uint8_t digits[20];
    if (value < 0) put(call, '-');
    for (int i = digits_of(digits, value < 0 ? -(uint64_t)value : (uint64_t)value); i--;)
        put(call, '0' + digits[i]);
}

/* As "%.15g" does, with ".0" after a whole number. */
static void say_float(of_call *call, double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    const uint64_t one = (uint64_t)1 << 52, fraction = bits % one;
    const int biased = (int)(bits >> 52 & 0x7ff);
    if (bits >> 63 && !(biased == 0x7ff && fraction)) put(call, '-');
    if (biased == 0x7ff || !(bits << 1)) {
        say(call, !biased ? "0.0" : fraction ? "nan" : "inf");
        return;
    }
    /* The value is an integer times 2^power. Halving is multiplying by 5, and moving the point. */
    uint8_t digits[MOST_DIGITS];
    int count = digits_of(digits, biased ? one + fraction : fraction), units = 0;
    int power = biased + !biased - 1075;
    for (; power > 0; power--) count = scale(digits, count, 2, 0);
    for (; power < 0; power++, units++) count = scale(digits, count, 5, 0);
    /* There are always more digits than are shown. A tie rounds to the even one. */
    int low = count - SHOWN_DIGITS, rest = digits[low] & 1;
    for (int i = 0; i < low - 1; i++) rest |= digits[i];
    count = low + scale(digits + low, SHOWN_DIGITS, 1, digits[low - 1] + (rest != 0) > 5);
    while (!digits[low]) low++;
    const int exponent = count - 1 - units;
    const bool is_plain = -4 <= exponent && exponent < SHOWN_DIGITS;
    if (!is_plain) units = count - 1;
    for (int i = units < count ? count - 1 : units; i >= low || i >= units - is_plain; i--) {
        if (i == units - 1) put(call, '.');
        put(call, low <= i && i < count ? '0' + digits[i] : '0');
    }
    if (is_plain) return;
    say(call, exponent < 0 ? "e-" : "e+");
    if (-10 < exponent && exponent < 0) put(call, '0');
    say_integer(call, exponent < 0 ? -exponent : exponent);
}

static void say_list(of_call *call, const int64_t *items, int64_t count, const char *separator) {
    put(call, '[');
    for (int i = 0; i < count && i <= OF_MAX_RANK; i++) {
        if (i) say(call, separator);
        if (i < OF_MAX_RANK) say_integer(call, items[i]);
        else say(call, "...");
    }
    put(call, ']');
}

#define DTYPE_NAME(name, size, scalar_type) #name "\0"

static void say_dtype(of_call *call, of_dtype dtype) {
    const char *name = OF_EACH_DTYPE(DTYPE_NAME);
    while (dtype) dtype -= !*name++;
    say(call, name);
}

static void say_truth(of_call *call, bool value) { say(call, value ? "True" : "False"); }

static void say_scalar(of_call *call, of_scalar value) {
    if (value.dtype == OF_FLOAT64) say_float(call, value.real);
    else if (value.dtype == OF_INT64) say_integer(call, value.integer);
    else say_truth(call, value.integer);
}

static void say_tensor(of_call *call, const of_tensor *t) {
    if (of_absent(t)) {
        say(call, "None");
        return;
    }
    say_dtype(call, of_dtype_of(t));
    say_list(call, t->shape, t->rank, ",");
}

of_status of_write_refusal(of_call *call, const char *format, ...) {
    if (!of_ok(call)) return call->status;
    va_list values;
    va_start(values, format);
    for (; *format; format++) {
        const int kind = *format == '%' ? *++format : '%';
        if (kind == 'i') say_integer(call, va_arg(values, int64_t));
        else if (kind == 'b') say_truth(call, va_arg(values, int));
        else if (kind == 'f') say_float(call, va_arg(values, double));
        else if (kind == 'n') say_scalar(call, va_arg(values, of_scalar));
        else if (kind == 's') say(call, va_arg(values, const char *));
        else if (kind == 'd') say_dtype(call, va_arg(values, of_dtype));
        else if (kind == 't') say_tensor(call, va_arg(values, const of_tensor *));
        else if (kind != 'l') put(call, *format);
        else {
            const of_ints list = va_arg(values, of_ints);
            say_list(call, list.items, list.count, ", ");
        }
    }
    va_end(values);
    return call->status = OF_INVALID;
}
