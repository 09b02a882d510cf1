// Runs a pass of a loop nest, which has defined of_run and its variables.

#ifdef OF_RESUMES
// First the last round in which any invocation paused. Then each one's loop, and each variable.
OF_OUTPUT(OF_STATE_BINDING, of_state)

#define of_real_words of_words
#define of_integer_words of_int_words
#define of_integer_of of_int_of
#define OF_RESTORE(slot, kind, name) name = of_##kind##_of(read_of_state(first + slot * count));
#define OF_SAVE(slot, kind, name) write_of_state(first + slot * count, of_##kind##_words(name));
#endif

void main() {
    const uint point = of_invocation_index(OF_GROUP_SIZE), count = of_parameter(0).x;
    if (point >= count) return;
#ifdef OF_RESUMES
    const uint first = 1 + point;
    of_resumed = read_of_state(first).x;
    if (of_resumed == OF_FINISHED) return;
    OF_EACH_VARIABLE(OF_RESTORE)
    of_turns_left = of_parameter(0).y;
    of_paused = OF_FINISHED;
    of_run(point);
    write_of_state(first, uvec2(of_paused, 0));
    if (of_paused == OF_FINISHED) return;
    OF_EACH_VARIABLE(OF_SAVE)
    atomicMax(OF_WORD(of_state, 0), of_parameter(0).z);
#else
    of_run(point);
#endif
}
