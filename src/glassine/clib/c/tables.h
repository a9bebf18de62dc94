/* The form in which `tables.py` writes a model down. It follows `runtime.Program`; numbers are registers. */

typedef int64_t word;
typedef const char *text;
typedef word routine(word, word);

#define LIST(type) struct { const type *items; size_t count; }
#define EACH(item, list) \
    for (__auto_type item = (list).items; item && item < (list).items + (list).count; item++)
#define NONE (-1)
#define NUMBER '\377' /* In a message, digits between two of these name a register to show. UTF-8 has no such byte. */

struct code { word into; routine *address; };
struct constant { word into, offset; };
struct input { word port, sizes, address; };

/* `sizes` are the registers with an offset in bytes, then the shape, then the strides in bytes. */
struct output { word address; const word *sizes; int is_in_place; };

/* What it means that the instruction at `position` has stopped. */
struct request {
    word position;
    enum { GROW, GROW_AND_KEEP, ASSUMPTION, MISMATCH, LAUNCH, INDIRECT_LAUNCH } kind;
    word subject; /* the arena, the launch, or the query that works out the numbers of `message` */
    word size;
    const char *message;
};

struct failure { word launch, number; const char *message; };

struct program {
    routine *interpret, *serve;
    LIST(word) instructions;
    LIST(word) queries; /* more instructions, for sizes that only a caller or a message needs */
    word output_query;
    LIST(word) registers, pointers, arenas;
    LIST(struct code) codes;
    LIST(struct constant) constants;
    LIST(struct input) inputs;
    LIST(struct output) outputs;
    LIST(struct request) requests;
    LIST(struct failure) failures;
};

/* On x86, a bit of one of CPUID's four words, and the bits of XCR0 for the registers that the system must save.
 * On Arm, a bit of one of Linux's auxiliary words, and the feature's names on the other systems. */
struct feature { unsigned leaf, subleaf, index, saved, bit; const char *apple; int windows; };

struct target {
    const char *name;
    size_t rank; /* its place among `kinds` */
    LIST(struct feature) features;
    LIST(struct program) programs; /* each takes the runs that break an assumption of the one before */
};

struct model {
    LIST(glassine_port) inputs, outputs;
    LIST(struct default_value { glassine_tensor tensor; word offset; }) defaults; /* one for each input */
    LIST(struct target) targets; /* best first */
    LIST(text) kinds;            /* the names of all targets of this architecture, best first */
};

extern const char glassine_weights[];
