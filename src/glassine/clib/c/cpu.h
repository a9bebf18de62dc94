/* Whether this CPU, and its system, can run a target's code. */

#ifdef __x86_64__

#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

static int has_bit(const struct feature *feature) {
    unsigned words[4];
    if (!__get_cpuid_count(feature->leaf, feature->subleaf, words, words + 1, words + 2, words + 3)) return 0;
    return words[feature->index] >> feature->bit & 1;
}

/* Linux wants to be asked before a process uses AMX. Its answer holds for all threads. */
static int may_use_tiles(void) {
#ifdef __linux__
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18, UNASKED = 0, GRANTED, REFUSED };
    static atomic_int answer;
    if (answer == UNASKED) answer = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) ? REFUSED : GRANTED;
    return answer == GRANTED;
#else
    return 1;
#endif
}

static int system_saves(unsigned state) {
    static const struct feature osxsave = {.leaf = 1, .index = 2, .bit = 27};
    unsigned low, high;
    if (!state) return 1;
    if (!has_bit(&osxsave)) return 0;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
#ifdef __APPLE__
    if (low & YMM_STATE) low |= ZMM_STATE; /* it starts to save them when a thread first uses them */
#endif
    return (low & state) == state && (!(state & TILE_STATE) || may_use_tiles());
}

static int has_feature(const struct feature *feature) { return has_bit(feature) && system_saves(feature->saved); }

#else

#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

static int has_feature(const struct feature *feature) {
#if defined(__APPLE__)
    int present = 0;
    size_t size = sizeof present;
    return !sysctlbyname(feature->apple, &present, &size, 0, 0) && present;
#elif defined(_WIN32)
    return IsProcessorFeaturePresent(feature->windows);
#else
    return getauxval(feature->index) >> feature->bit & 1;
#endif
}

#endif

static int can_run(const struct target *target) {
    EACH(feature, target->features) if (!has_feature(feature)) return 0;
    return 1;
}
