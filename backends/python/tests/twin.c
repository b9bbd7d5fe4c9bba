/* The example's layer with one memory fault for each tactic, on a device that prints what it is asked to do.
 * twin.py does the same in Python. */
#include <stdio.h>
#include <stdlib.h>

#define moecheck_get_backend example_backend
#include "../../example/example.c" /* NOLINT(bugprone-suspicious-include) */
#undef moecheck_get_backend

enum { kMostEntries = 64 };

typedef struct Graph {
  moecheck_call call;
  moecheck_param params[kMostEntries];
  moecheck_tensor inputs[kMostEntries];
  moecheck_tensor outputs[kMostEntries];
} Graph;

static Graph* capturing;

static moecheck_status trace(const char* step) {
  FILE* file = fopen(getenv("TWIN_TRACE"), "a");
  if (!file) return MOECHECK_ERROR;
  fprintf(file, "%s\n", step);
  return fclose(file) == 0 ? MOECHECK_OK : MOECHECK_ERROR;
}

static bf16* end_of(const DLTensor* tensor) {
  return (bf16*)tensor->data + tensor->shape[0] * tensor->strides[0];
}

static void compute(const moecheck_call* call) {
  const DLTensor* x = moecheck_input(call, "x");
  const DLTensor* w2 = moecheck_input(call, "w2");
  const DLTensor* out = moecheck_output(call, "out");
  const bf16 last = end_of(out)[-1];
  const bf16 scratch = *(bf16*)call->workspace;
  run(NULL, NULL, call, NULL);
  const struct {
    const char* tactic;
    bf16* place;
    bf16 value;
  } faults[] = {
      {"past_output", end_of(out), 0},
      {"before_output", (bf16*)out->data - 1, 0},
      {"unwritten_output", end_of(out) - 1, last},
      {"past_workspace", (bf16*)((char*)call->workspace + call->workspace_size), 0},
      {"reads_workspace", out->data, scratch},
      {"past_input", end_of(x), 0},
      {"changes_input", x->data, 0x4242},
      {"row_padding", (bf16*)x->data + x->shape[1], 0},
      {"past_weight", end_of(w2), 0},
      {"changes_weight", w2->data, 0x4242},
  };
  for (size_t i = 0; i < sizeof faults / sizeof *faults; ++i) {
    if (strcmp(call->tactic, faults[i].tactic) == 0) *faults[i].place = faults[i].value;
  }
}

static moecheck_status launch(void* instance, void* prepared, const moecheck_call* call,
                              const moecheck_reply* reply) {
  (void)instance, (void)prepared, (void)reply;
  if (!capturing) {
    compute(call);
    return trace("launch");
  }
  capturing->call = *call;
  capturing->call.params = memcpy(capturing->params, call->params, call->param_count * sizeof *call->params);
  capturing->call.inputs = memcpy(capturing->inputs, call->inputs, call->input_count * sizeof *call->inputs);
  capturing->call.outputs =
      memcpy(capturing->outputs, call->outputs, call->output_count * sizeof *call->outputs);
  return MOECHECK_OK;
}

static moecheck_status begin_capture(void* instance, void* stream) {
  (void)instance, (void)stream;
  capturing = calloc(1, sizeof *capturing);
  return capturing ? MOECHECK_OK : MOECHECK_ERROR;
}

static moecheck_status end_capture(void* instance, void* stream, void** graph) {
  (void)instance, (void)stream;
  *graph = capturing;
  capturing = NULL;
  return MOECHECK_OK;
}

static moecheck_status launch_graph(void* instance, void* graph, void* stream) {
  (void)instance, (void)stream;
  compute(&((Graph*)graph)->call);
  return trace("replay");
}

static void destroy(void* instance, void* thing) {
  (void)instance;
  free(thing);
}

static moecheck_status create_event(void* instance, void** event) {
  (void)instance;
  *event = malloc(1);
  return MOECHECK_OK;
}

static moecheck_status record_event(void* instance, void* event, void* stream) {
  (void)instance, (void)event, (void)stream;
  return trace("event");
}

static moecheck_status elapsed_us(void* instance, void* start, void* stop, double* microseconds) {
  (void)instance, (void)start, (void)stop;
  *microseconds = 250;
  return MOECHECK_OK;
}

/* A plug-in has its own way. This stands for that of the cuda backend. */
static moecheck_status flush_cache(void* instance, void* stream) {
  (void)instance, (void)stream;
  trace("read 5 times the cache");
  return trace("hold");
}

static moecheck_status read_state(void* instance, const moecheck_reply* reply) {
  (void)instance;
  moecheck_put_real(reply, "clock_mhz", 1234);
  return trace("state");
}

static void describe_twin(const moecheck_reply* reply) {
  moecheck_put_text(reply, "name", "twin");
  moecheck_put_text(reply, "tactics",
                    "right,past_output,before_output,unwritten_output,past_workspace,reads_workspace,"
                    "past_input,changes_input,row_padding,past_weight,changes_weight");
}

static moecheck_status open_twin(int32_t index, void** instance, const moecheck_reply* reply) {
  (void)index;
  *instance = NULL;
  moecheck_put_text(reply, "device", "Acme X1");
  return MOECHECK_OK;
}

const moecheck_backend* moecheck_get_backend(void) {
  static const moecheck_device device = {
      .size = sizeof(moecheck_device),
      .device_type = kDLCPU,
      .create_event = create_event,
      .destroy_event = destroy,
      .record_event = record_event,
      .elapsed_us = elapsed_us,
      .begin_capture = begin_capture,
      .end_capture = end_capture,
      .launch_graph = launch_graph,
      .destroy_graph = destroy,
      .flush_cache = flush_cache,
      .read_state = read_state,
  };
  static moecheck_backend backend;
  backend = *example_backend();
  backend.describe = describe_twin;
  backend.open = open_twin;
  backend.profile = NULL;
  backend.run = launch;
  backend.device = &device;
  return &backend;
}
