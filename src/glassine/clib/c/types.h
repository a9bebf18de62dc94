/* The types that all of glassine's libraries share. */
#ifndef GLASSINE_TYPES_1
#define GLASSINE_TYPES_1

typedef enum glassine_status {
    GLASSINE_OK = 0,
    GLASSINE_ERROR_ARGUMENT = 1,    /* a null pointer, a wrong count or a meaningless option */
    GLASSINE_ERROR_INPUT = 2,       /* a tensor does not fit its port */
    GLASSINE_ERROR_SHAPE = 3,       /* sizes do not fit together */
    GLASSINE_ERROR_RUN = 4,         /* a step failed, as on an index that is out of range */
    GLASSINE_ERROR_MEMORY = 5,      /* the memory limit was reached, or the system refused */
    GLASSINE_ERROR_TIMEOUT = 6,
    GLASSINE_ERROR_BUSY = 7,        /* another thread is running this instance */
    GLASSINE_ERROR_UNSUPPORTED = 8  /* no target of the library fits this CPU */
} glassine_status;

typedef struct glassine_error {
    glassine_status status;
    char message[1020]; /* UTF-8 */
} glassine_error;

/* Element types, with ONNX's numbers. An element takes whole bytes, even if it has fewer than 8 bits. */
typedef enum glassine_dtype {
    GLASSINE_DEFAULT = 0, /* in place of an input that has a default */
@DTYPES@
} glassine_dtype;

/* An input or an output of the model. */
typedef struct glassine_port {
    const char *name; /* UTF-8 */
    glassine_dtype dtype;
    int rank;
    const int64_t *shape;          /* -1 where the size is dynamic */
    const char *const *size_names; /* such as "batch"; "" where the size is fixed */
    size_t element_bytes;
    int has_default;
} glassine_port;

/* A dense, row-major tensor, aligned for its elements. */
typedef struct glassine_tensor {
    glassine_dtype dtype;
    int rank;
    const int64_t *shape;
    const void *data;
} glassine_tensor;

/* A field that is 0 takes its default. */
typedef struct glassine_options {
    int threads;          /* the most that a run uses, its caller included; by default, the cores of the process */
    int64_t memory_limit; /* bytes for a run's values; by default, the machine's memory */
    double timeout;       /* seconds after which a run stops between two steps; by default, never */
} glassine_options;

#endif
