/* The library's interface. It does for the native interpreter what `runtime/executor.py` does in Python: it sets up
 * registers, grows arenas, and turns other stops into errors. All of the running is generated code.
 *
 * `constants.h`, `model.h` and `data.h` are written for each model, the first from the runtime's own definitions.
 */
#define _GNU_SOURCE
#ifdef _WIN32
#define GLASSINE_API __declspec(dllexport)
#else
#define GLASSINE_API __attribute__((visibility("default")))
#endif

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "constants.h"
#include "model.h"
#include "tables.h"
#include "system.h"
#include "cpu.h"
#include "data.h"

#define AT_MOST(a, b) ((a) < (b) ? (a) : (b))
#define AT_LEAST(a, b) ((a) > (b) ? (a) : (b))
#define BROKEN_ASSUMPTION ((glassine_status)-1)

/* An arena is two words, as in a program's registers. */
enum { ADDRESS, CAPACITY };

typedef struct PUBLIC(instance) {
    word frame[FRAME_WORDS];
    const struct target *target;
    word *registers[MOST_PROGRAMS];
    word *pool;
    struct worker *workers; /* the first is the caller of a run */
    word worker_count, memory, memory_limit;
    double timeout;
    atomic_flag is_running;
    glassine_tensor inputs[INPUTS + 1];
    word input_copies[INPUTS + 1][2], output_copies[OUTPUTS + 1][2];
    word shapes[OUTPUTS + 1][MOST_AXES + 1];
} instance;

/* Errors */

__attribute__((format(printf, 3, 4)))
static glassine_status fail(glassine_error *error, glassine_status status, const char *format, ...) {
    if (!error) return status;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    if (length >= (int)sizeof error->message) { /* cut it between two characters */
        char *end = error->message + sizeof error->message - 4;
        while ((*end & 0xC0) == 0x80) end--;
        strcpy(end, "...");
    }
    return error->status = status;
}

static glassine_status succeed(glassine_error *error) {
    if (error) error->status = GLASSINE_OK, error->message[0] = 0;
    return GLASSINE_OK;
}

/* Fail with a message of the program's, with the values of its registers filled in. */
static glassine_status fail_showing(glassine_error *error, glassine_status status, const char *message, const word *r) {
    char text[sizeof error->message + 32], *end = text;
    for (; *message && end < text + sizeof error->message; message++) {
        if (*message == NUMBER) end += sprintf(end, "%lld", (long long)r[strtol(message + 1, (char **)&message, 10)]);
        else *end++ = *message;
    }
    *end = 0;
    return fail(error, status, "%s", text);
}

/* Memory */

static void *zeros(size_t size) {
    void *block = block_allocate(size);
    return block ? memset(block, 0, size) : 0;
}

static void release(instance *self, word *arena) {
    if (arena[ADDRESS]) self->memory -= arena[CAPACITY];
    block_free((void *)arena[ADDRESS]);
    arena[ADDRESS] = 0, arena[CAPACITY] = -1;
}

static glassine_status grow(instance *self, word *arena, word size, int keep, glassine_error *error) {
    word had = arena[ADDRESS] ? arena[CAPACITY] : 0;
    if (!keep) release(self, arena);
    word room = self->memory_limit - self->memory;
    if ((size = AT_LEAST(size, 0)) > room) {
        return fail(error, GLASSINE_ERROR_MEMORY, "the run needs at least %llu bytes, but memory_limit is %lld",
                    (unsigned long long)self->memory + size, (long long)self->memory_limit);
    }
    /* What has grown once tends to go on, as in generating text. */
    word ample = keep ? AT_LEAST(size, 2 * had) : had ? size + size / 4 : size;
    if (ample <= room / 2) size = ample;
    void *block = block_allocate(size + SPARE);
    if (!block) return fail(error, GLASSINE_ERROR_MEMORY, "the system refused %lld bytes", (long long)size);
    if (arena[ADDRESS]) memcpy(block, (void *)arena[ADDRESS], had);
    release(self, arena);
    arena[ADDRESS] = (word)block, arena[CAPACITY] = size;
    self->memory += size;
    return GLASSINE_OK;
}

static glassine_status reserve(instance *self, word *arena, word size, glassine_error *error) {
    return arena[ADDRESS] && size <= arena[CAPACITY] ? GLASSINE_OK : grow(self, arena, size, 0, error);
}

static word *registers_of(instance *self, const struct program *program) {
    return self->registers[program - self->target->programs.items];
}

/* Give back all but the copies of inputs, which the present run may still need. */
static void release_values(instance *self) {
    EACH(program, self->target->programs) {
        word *r = registers_of(self, program);
        if (!r) continue;
        r[FIXED_EPOCH]++, r[FIXED_STRIDE] = 0;
        EACH(arena, program->arenas) release(self, r + *arena);
    }
    for (int i = 0; i < OUTPUTS; i++) release(self, self->output_copies[i]);
}

static int lies_in(const word *arena, const void *data) {
    return arena[ADDRESS] && arena[ADDRESS] <= (word)data && (word)data < arena[ADDRESS] + arena[CAPACITY];
}

/* Say whether a run may overwrite or free what is at `data`. */
static int is_ours(instance *self, const void *data) {
    EACH(program, self->target->programs) {
        EACH(arena, program->arenas) if (lies_in(registers_of(self, program) + *arena, data)) return 1;
    }
    for (int i = 0; i < OUTPUTS; i++) if (lies_in(self->output_copies[i], data)) return 1;
    return 0;
}

/* Instances */

/* The interpreter adds up the two words of a timespec, so the second may hold it all. */
static void read_clock(word clock_id, word *timespec) { timespec[0] = 0, timespec[1] = nanoseconds(); }

/* Choose the best target that this CPU runs, and that is no higher than the environment allows. */
static glassine_status choose_target(const struct target **chosen, glassine_error *error) {
    const char *setting = getenv(TARGET_SETTING);
    size_t highest = 0;
    if (setting && *setting) {
        while (highest < model.kinds.count && strcasecmp(setting, model.kinds.items[highest])) highest++;
        if (highest == model.kinds.count)
            return fail(error, GLASSINE_ERROR_ARGUMENT, TARGET_SETTING " is \"%s\", which is no target here", setting);
    }
    EACH(target, model.targets) if (target->rank >= highest && can_run(target)) return *chosen = target, GLASSINE_OK;
    return fail(error, GLASSINE_ERROR_UNSUPPORTED, "the library was built for " TARGET_NAMES ", and this CPU runs none%s",
                highest ? " that " TARGET_SETTING " allows" : " of them");
}

static int start_pool(instance *self, word threads) {
    self->pool = zeros(sizeof(word) * (POOL_STATES + threads * POOL_LINE));
    self->workers = zeros(sizeof(struct worker) * threads);
    if (!self->pool || !self->workers) return 0;
    self->pool[POOL_ACQUIRE] = (word)semaphore_wait, self->pool[POOL_RELEASE] = (word)semaphore_post;
    for (word index = 0; index < threads; index++) {
        struct worker *worker = self->workers + index;
        word *state = self->pool + POOL_STATES + index * POOL_LINE;
        if (!semaphore_open(worker)) return 0;
        self->worker_count++;
        state[POOL_LOCK] = (word)worker, state[POOL_POOL] = (word)self->pool, state[POOL_INDEX] = index;
        worker->serve = self->target->programs.items->serve, worker->state = (word)state;
        worker->is_started = index && thread_start(worker); /* if the system refuses, the others steal its share */
    }
    return 1;
}

static word *new_registers(instance *self, const struct program *program) {
    word *r = block_allocate(sizeof(word) * program->registers.count);
    if (!r) return 0;
    memcpy(r, program->registers.items, sizeof(word) * program->registers.count);
    EACH(pointer, program->pointers) r[*pointer] += (word)r;
    EACH(code, program->codes) r[code->into] = (word)code->address;
    EACH(constant, program->constants) r[constant->into] = (word)(glassine_weights + constant->offset);
    r[FIXED_THREADS] = self->worker_count, r[FIXED_POOL] = (word)self->pool, r[FIXED_SCRATCH_CAPACITY] = -1;
    r[FIXED_CLOCK] = (word)read_clock, r[FIXED_YIELD] = (word)thread_yield;
    return r;
}

glassine_status PUBLIC(create_instance)(const glassine_options *options, instance **made, glassine_error *error) {
    glassine_options given = options ? *options : (glassine_options){0};
    const struct target *target = 0;
    if (!made) return fail(error, GLASSINE_ERROR_ARGUMENT, "the place for the instance is NULL");
    *made = 0;
    if (given.threads < 0 || given.memory_limit < 0 || !(given.timeout >= 0))
        return fail(error, GLASSINE_ERROR_ARGUMENT, "threads, memory_limit and timeout must be 0 or more");
    glassine_status status = choose_target(&target, error);
    if (status) return status;

    instance *self = zeros(sizeof *self);
    if (!self) return fail(error, GLASSINE_ERROR_MEMORY, "the system refused the memory for an instance");
    word threads = given.threads ? given.threads : core_count();
    word limit = given.memory_limit ? given.memory_limit : physical_memory();
    self->target = target, self->timeout = given.timeout, self->memory_limit = AT_MOST(limit, NEVER / 2);
    int is_whole = start_pool(self, AT_MOST(AT_LEAST(threads, 1), MAX_THREADS));
    for (size_t i = 0; is_whole && i < target->programs.count; i++)
        is_whole = !!(self->registers[i] = new_registers(self, target->programs.items + i));
    if (!is_whole) {
        PUBLIC(free_instance)(self);
        return fail(error, GLASSINE_ERROR_MEMORY, "the system refused the memory for an instance");
    }
    self->frame[FRAME_THREADS] = self->worker_count, self->frame[FRAME_PERIOD] = NEVER;
    *made = self;
    return succeed(error);
}

void PUBLIC(free_instance)(instance *self) {
    if (!self) return;
    for (word i = 0; i < self->worker_count; i++) self->workers[i].is_ending = 1, semaphore_post(self->workers + i);
    for (word i = 0; i < self->worker_count; i++) if (self->workers[i].is_started) thread_join(self->workers + i);
    for (word i = 0; i < self->worker_count; i++) semaphore_close(self->workers + i);
    release_values(self);
    for (int i = 0; i < INPUTS; i++) release(self, self->input_copies[i]);
    for (int i = 0; i < MOST_PROGRAMS; i++) block_free(self->registers[i]);
    block_free(self->workers), block_free(self->pool), block_free(self);
}

const char *PUBLIC(target)(const instance *self) { return self ? self->target->name : ""; }

const glassine_port *PUBLIC(inputs)(size_t *count) {
    if (count) *count = INPUTS;
    return model.inputs.items;
}

const glassine_port *PUBLIC(outputs)(size_t *count) {
    if (count) *count = OUTPUTS;
    return model.outputs.items;
}

/* Inputs and outputs */

/* Return the bytes of a tensor of this shape, or NONE if no tensor can have it. */
static word bytes_of(const glassine_port *port, const word *shape) {
    word bytes = port->element_bytes, is_empty = 0;
    for (int axis = 0; axis < port->rank; axis++) {
        is_empty |= !shape[axis];
        if (shape[axis] < 0 || __builtin_mul_overflow(bytes, AT_LEAST(shape[axis], 1), &bytes)) return NONE;
    }
    return is_empty ? 0 : bytes;
}

static glassine_status check_input(const glassine_port *port, const glassine_tensor *given, glassine_error *error) {
#define REFUSE(problem, ...) fail(error, GLASSINE_ERROR_INPUT, "input \"%s\" " problem, port->name, ##__VA_ARGS__)
    if (given->dtype == GLASSINE_DEFAULT) return REFUSE("is not given, and has no default");
    if (given->dtype != port->dtype)
        return REFUSE("must be %s, not %s", dtype_name(port->dtype), dtype_name(given->dtype));
    if (given->rank != port->rank) return REFUSE("has rank %d, not %d", given->rank, port->rank);
    if (given->rank && !given->shape) return REFUSE("has NULL for its shape");
    for (int axis = 0; axis < port->rank; axis++) {
        long long size = given->shape[axis], fixed = port->shape[axis];
        if (fixed != NONE && size != fixed) return REFUSE("has size %lld on axis %d, not %lld", size, axis, fixed);
        if (size < 0) return REFUSE("has size %lld on axis %d", size, axis);
    }
    word bytes = bytes_of(port, given->shape);
    if (bytes == NONE) return REFUSE("is too large to count its bytes in 64 bits");
    if (bytes && !given->data) return REFUSE("has NULL for its data");
    int alignment = AT_MOST(port->element_bytes, 8);
    if (bytes && (word)given->data % alignment) return REFUSE("is not aligned to %d bytes", alignment);
    return GLASSINE_OK;
#undef REFUSE
}

/* Check an input and note it in the instance: its default if it is left out, and a copy if it is an earlier output. */
static glassine_status accept_input(instance *self, int index, const glassine_tensor *given, glassine_error *error) {
    const glassine_port *port = model.inputs.items + index;
    glassine_tensor *accepted = self->inputs + index;
    glassine_status status;
    if (given->dtype == GLASSINE_DEFAULT && port->has_default) {
        *accepted = model.defaults.items[index].tensor;
        accepted->data = glassine_weights + model.defaults.items[index].offset;
        return GLASSINE_OK;
    }
    if ((status = check_input(port, given, error))) return status;
    *accepted = *given;
    word bytes = bytes_of(port, given->shape), *copy = self->input_copies[index];
    if (!bytes) accepted->data = glassine_weights;
    else if (is_ours(self, given->data)) {
        if ((status = reserve(self, copy, bytes, error))) return status;
        accepted->data = memcpy((void *)copy[ADDRESS], given->data, bytes);
    }
    return GLASSINE_OK;
}

/* Say whether a program reads every input that is given. One that assumes the defaults does not. */
static int takes(const struct program *program, const glassine_tensor *inputs) {
    int unread = 0;
    for (int i = 0; i < INPUTS; i++) unread += inputs[i].dtype != GLASSINE_DEFAULT;
    EACH(input, program->inputs) unread -= inputs[input->port].dtype != GLASSINE_DEFAULT;
    return !unread;
}

/* Copy a view's elements in row-major order, and return the end of the copy. */
static char *gather(char *to, const char *from, const word *shape, const word *strides, int rank, size_t element) {
    if (!rank || (rank == 1 && *strides == (word)element)) {
        size_t bytes = rank ? *shape * element : element;
        return (char *)memcpy(to, from, bytes) + bytes;
    }
    for (word i = 0; i < *shape; i++) to = gather(to, from + i * *strides, shape + 1, strides + 1, rank - 1, element);
    return to;
}

static glassine_status collect(
    instance *self, const struct program *program, glassine_tensor *results, glassine_error *error
) {
    const word *r = registers_of(self, program);
    word shapes[OUTPUTS + 1][MOST_AXES + 1], strides[MOST_AXES + 1];
    for (int i = 0; i < OUTPUTS; i++) {
        const glassine_port *port = model.outputs.items + i;
        const struct output *output = program->outputs.items + i;
        const char *data = (const char *)(r[output->address] + r[output->sizes[0]]);
        for (int axis = 0; axis < port->rank; axis++)
            shapes[i][axis] = r[output->sizes[1 + axis]], strides[axis] = r[output->sizes[1 + port->rank + axis]];
        word bytes = bytes_of(port, shapes[i]), *copy = self->output_copies[i];
        if (bytes == NONE) return fail(error, GLASSINE_ERROR_SHAPE, "output \"%s\" is too large", port->name);
        if (!bytes) data = glassine_weights;
        else if (!output->is_in_place) {
            if (reserve(self, copy, bytes, error)) return GLASSINE_ERROR_MEMORY;
            gather((char *)copy[ADDRESS], data, shapes[i], strides, port->rank, port->element_bytes);
            data = (const char *)copy[ADDRESS];
        }
        results[i] = (glassine_tensor){port->dtype, port->rank, self->shapes[i], data};
    }
    memcpy(self->shapes, shapes, sizeof shapes); /* only now, since an input may have one of these for its shape */
    return GLASSINE_OK;
}

/* Runs */

static word interpret(instance *self, const struct program *program, const word *instructions, word position) {
    self->frame[FRAME_REGISTERS] = (word)registers_of(self, program);
    self->frame[FRAME_INSTRUCTIONS] = (word)instructions;
    return program->interpret((word)self->frame, position);
}

static glassine_status overflow(glassine_error *error) {
    return fail(error, GLASSINE_ERROR_SHAPE, "the sizes of this run are too large to count in 64 bits");
}

/* Deal with the stop at `position`. The run goes on if this succeeds. */
static glassine_status serve(instance *self, const struct program *program, word position, glassine_error *error) {
    word *r = registers_of(self, program);
    if (program->instructions.items[position * INSTRUCTION_WORDS] == OPCODE_POLL)
        return fail(error, GLASSINE_ERROR_TIMEOUT, "the run was stopped at its timeout of %g s", self->timeout);
    EACH(request, program->requests) {
        if (request->position != position) continue;
        switch (request->kind) {
        case GROW:
        case GROW_AND_KEEP:
            r[FIXED_EPOCH]++;
            return grow(self, r + request->subject, r[request->size], request->kind == GROW_AND_KEEP, error);
        case ASSUMPTION:
            return BROKEN_ASSUMPTION;
        case MISMATCH:
            if (request->subject != NONE
                && interpret(self, program, program->queries.items, request->subject) != FINISHED)
                return overflow(error);
            return fail_showing(error, GLASSINE_ERROR_SHAPE, request->message, r);
        case LAUNCH:
        case INDIRECT_LAUNCH:
            EACH(failure, program->failures) {
                word launch = request->kind == LAUNCH ? request->subject : r[request->subject];
                if (failure->launch == launch && failure->number == r[launch + DESCRIBED_FAILURE])
                    return fail_showing(error, GLASSINE_ERROR_RUN, failure->message, r);
            }
        }
    }
    return overflow(error);
}

static glassine_status run_program(
    instance *self, const struct program *program, word deadline, glassine_tensor *results, glassine_error *error
) {
    word *r = registers_of(self, program), position = -1;
    glassine_status status;
    r[FIXED_DEADLINE] = deadline;
    EACH(input, program->inputs) {
        const glassine_tensor *given = self->inputs + input->port;
        for (int axis = 0; axis < given->rank; axis++) r[input->sizes + axis] = given->shape[axis];
        if (input->address != NONE) r[input->address] = (word)given->data;
    }
    while ((position = interpret(self, program, program->instructions.items, position + 1)) != FINISHED)
        if ((status = serve(self, program, position, error))) return status;
    if (interpret(self, program, program->queries.items, program->output_query) != FINISHED) return overflow(error);
    return collect(self, program, results, error);
}

static glassine_status run_model(
    instance *self, const glassine_tensor *inputs, glassine_tensor *results, glassine_error *error
) {
    glassine_status status;
    word deadline = self->timeout ? nanoseconds() + (word)AT_MOST(self->timeout * 1e9, NEVER / 2) : NEVER;
    for (int i = 0; i < INPUTS; i++) if ((status = accept_input(self, i, inputs + i, error))) return status;
    EACH(program, self->target->programs) {
        if (!takes(program, inputs)) continue;
        int tries = self->memory ? 2 : 1; /* it may fit, once what earlier runs grew is gone */
        while (tries-- && (status = run_program(self, program, deadline, results, error)) == GLASSINE_ERROR_MEMORY)
            release_values(self);
        if (status != BROKEN_ASSUMPTION) return status;
    }
    return fail(error, GLASSINE_ERROR_SHAPE, "these inputs break an assumption that the library was built on");
}

glassine_status PUBLIC(run)(
    instance *self, const glassine_tensor *inputs, size_t input_count, glassine_tensor *outputs, size_t output_count,
    glassine_error *error
) {
    if (!self) return fail(error, GLASSINE_ERROR_ARGUMENT, "the instance is NULL");
    if (input_count != INPUTS || output_count != OUTPUTS) {
        return fail(error, GLASSINE_ERROR_ARGUMENT, "the model has %d inputs and %d outputs, not %llu and %llu", INPUTS,
                    OUTPUTS, (unsigned long long)input_count, (unsigned long long)output_count);
    }
    if ((INPUTS && !inputs) || (OUTPUTS && !outputs))
        return fail(error, GLASSINE_ERROR_ARGUMENT, "the array of inputs or of outputs is NULL");
    if (atomic_flag_test_and_set(&self->is_running))
        return fail(error, GLASSINE_ERROR_BUSY, "this instance is already running; give each thread its own");
    glassine_tensor results[OUTPUTS + 1];
    glassine_status status = run_model(self, inputs, results, error);
    for (int i = 0; i < OUTPUTS; i++) outputs[i] = status ? (glassine_tensor){0} : results[i];
    atomic_flag_clear(&self->is_running);
    return status ? status : succeed(error);
}
