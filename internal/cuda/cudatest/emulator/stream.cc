// Streams, events, capture and graphs.
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "driver.h"

namespace {

enum CaptureMode { kGlobal = 0, kRelaxed = 2 };

// Indices into a capture's work.
using Nodes = std::set<size_t>;

// A graph replays its work one piece at a time, in the order of capture. That
// respects every dependency, and CUDA promises no overlap between branches.
struct Capture {
  std::thread::id thread;
  Handle origin;
  bool invalidated = false;
  bool ended = false;
  std::vector<Work> work;
};

struct Stream {
  Device* device;
  std::deque<Work> queue;
  uint64_t queued = 0, finished = 0;
  bool destroyed = false;
  std::condition_variable changed;
  std::shared_ptr<Capture> capture;
  Nodes follows;  // during a capture, all that the next work comes after
};

// A point in a stream. Without a stream it has always been reached.
struct Mark {
  std::shared_ptr<Stream> stream;
  uint64_t position;
};

// An event last recorded during a capture has that capture in place of a mark.
struct Event {
  Device* device;
  Mark mark;
  std::shared_ptr<Capture> capture;
  Nodes follows;
};

struct Graph {
  std::vector<Work> work;
  Mark last_replay;
};

// Never destroyed: streams may still be running when the process exits.
// A destroyed stream stays listed until its queue is empty.
auto& streams = *new std::map<Handle, std::shared_ptr<Stream>>;
auto& events = *new std::map<Handle, Event>;
auto& graphs = *new std::map<Handle, Graph>;  // instantiated or not

__thread int capture_mode = kGlobal;

void serve(Handle handle, std::shared_ptr<Stream> stream) {
  Lock lock(state);
  for (;;) {
    stream->changed.wait(lock, [&] { return stream->destroyed || !stream->queue.empty(); });
    if (stream->queue.empty()) break;
    Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    work();
    lock.lock();
    stream->finished++;
    stream->changed.notify_all();
  }
  streams.erase(handle);
}

Handle start_stream() {
  Handle handle = new_handle();
  auto stream = streams[handle] = std::make_shared<Stream>();
  stream->device = current;
  std::thread(serve, handle, stream).detach();
  return handle;
}

// Zero, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD all name the one default stream.
bool is_default(Handle handle) { return handle <= 2; }

// Null unless handle is a live stream of the current context.
std::shared_ptr<Stream> find_stream(Handle handle) {
  if (is_default(handle)) {
    if (!current->default_stream) current->default_stream = start_stream();
    handle = current->default_stream;
  }
  auto* found = lookup(streams, handle);
  return found && !(*found)->destroyed && (*found)->device == current ? *found : nullptr;
}

#define ENTER_STREAM(handle)         \
  ENTER();                           \
  auto stream = find_stream(handle); \
  if (!stream) return INVALID_HANDLE

Mark end_of(const std::shared_ptr<Stream>& stream) { return {stream, stream->queued}; }

void await(Lock& lock, const Mark& mark) {
  if (mark.stream) mark.stream->changed.wait(lock, [&] { return mark.stream->finished >= mark.position; });
}

Work awaiting(Mark mark) {
  return [mark] {
    Lock lock(state);
    await(lock, mark);
  };
}

// Asking after a stream's progress ruins its capture, whatever the thread's mode.
bool breaks_capture_of(Stream& stream) {
  if (!stream.capture) return breaks_capture();
  stream.capture->invalidated = true;
  return true;
}

}  // namespace

bool breaks_capture() {
  if (capture_mode == kRelaxed) return false;
  bool broke = false;
  for (auto& [handle, stream] : streams) {
    if (stream->capture) broke = stream->capture->invalidated = true;
  }
  return broke;
}

Result enqueue(Handle handle, Work work) {
  auto stream = find_stream(handle);
  if (!stream) return INVALID_HANDLE;
  if (Capture* capture = stream->capture.get()) {
    if (capture->invalidated) return STREAM_CAPTURE_INVALIDATED;
    stream->follows.insert(capture->work.size());
    capture->work.push_back(std::move(work));
    return SUCCESS;
  }
  stream->queue.push_back(std::move(work));
  stream->queued++;
  stream->changed.notify_all();
  return SUCCESS;
}

void synchronize_device(Lock& lock) {
  std::vector<Mark> ends;
  for (auto& [handle, stream] : streams) {
    if (stream->device == current) ends.push_back(end_of(stream));
  }
  for (const Mark& end : ends) await(lock, end);
}

API cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return SUCCESS;
}

API cuStreamCreate(Handle* handle, unsigned flags) {
  constexpr unsigned kNonBlocking = 1;
  ENTER();
  if (flags != kNonBlocking) return NOT_SUPPORTED;
  *handle = start_stream();
  return SUCCESS;
}

API cuStreamDestroy_v2(Handle handle) {
  ENTER_STREAM(handle);
  if (is_default(handle)) return INVALID_HANDLE;
  stream->destroyed = true;
  stream->changed.notify_all();
  return SUCCESS;
}

API cuStreamSynchronize(Handle handle) {
  ENTER_STREAM(handle);
  if (breaks_capture_of(*stream)) return STREAM_CAPTURE_UNSUPPORTED;
  await(lock, end_of(stream));
  return SUCCESS;
}

API cuStreamQuery(Handle handle) {
  ENTER_STREAM(handle);
  if (breaks_capture_of(*stream)) return STREAM_CAPTURE_UNSUPPORTED;
  return stream->finished == stream->queued ? SUCCESS : NOT_READY;
}

API cuEventCreate(Handle* handle, unsigned) {
  ENTER();
  events[*handle = new_handle()].device = current;
  return SUCCESS;
}

API cuEventDestroy_v2(Handle handle) {
  ENTER();
  return events.erase(handle) ? SUCCESS : INVALID_HANDLE;
}

API cuEventRecord(Handle event_handle, Handle handle) {
  ENTER_STREAM(handle);
  Event* event = lookup(events, event_handle);
  if (!event || event->device != current) return INVALID_HANDLE;
  *event = {current, stream->capture ? Mark{} : end_of(stream), stream->capture, stream->follows};
  return SUCCESS;
}

API cuStreamWaitEvent(Handle handle, Handle event_handle, unsigned flags) {
  ENTER_STREAM(handle);
  Event* event = lookup(events, event_handle);
  if (!event) return INVALID_HANDLE;
  if (flags) return NOT_SUPPORTED;
  if (!event->capture && !event->mark.stream) return SUCCESS;
  if (!event->capture && !stream->capture) return enqueue(handle, awaiting(event->mark));
  if (event->capture && event->capture->ended) return CAPTURED_EVENT;
  if (stream->capture && stream->capture != event->capture) {
    stream->capture->invalidated = true;
    return event->capture ? STREAM_CAPTURE_MERGE : STREAM_CAPTURE_ISOLATION;
  }
  if (is_default(handle)) return STREAM_CAPTURE_UNSUPPORTED;
  stream->capture = event->capture;
  stream->follows.insert(event->follows.begin(), event->follows.end());
  return SUCCESS;
}

API cuStreamIsCapturing(Handle handle, int* status) {
  enum { kNone, kActive, kInvalidated };
  ENTER_STREAM(handle);
  *status = !stream->capture ? kNone : stream->capture->invalidated ? kInvalidated : kActive;
  return SUCCESS;
}

API cuStreamBeginCapture_v2(Handle handle, int mode) {
  ENTER_STREAM(handle);
  if (mode != kGlobal) return NOT_SUPPORTED;
  if (is_default(handle)) return STREAM_CAPTURE_UNSUPPORTED;
  if (stream->capture) return ILLEGAL_STATE;
  stream->capture = std::make_shared<Capture>(Capture{std::this_thread::get_id(), handle});
  return SUCCESS;
}

API cuStreamEndCapture(Handle handle, Handle* graph) {
  ENTER_STREAM(handle);
  auto capture = stream->capture;
  if (!capture) return ILLEGAL_STATE;
  if (capture->origin != handle) return STREAM_CAPTURE_UNMATCHED;
  if (capture->thread != std::this_thread::get_id()) return STREAM_CAPTURE_WRONG_THREAD;
  bool joined = stream->follows.size() == capture->work.size();
  capture->ended = true;
  for (auto& [other_handle, other] : streams) {
    if (other->capture != capture) continue;
    other->capture = nullptr;
    other->follows.clear();
  }
  if (capture->invalidated) return STREAM_CAPTURE_INVALIDATED;
  if (!joined) return STREAM_CAPTURE_UNJOINED;
  graphs[*graph = new_handle()].work = std::move(capture->work);
  return SUCCESS;
}

API cuGraphInstantiateWithFlags(Handle* instance, Handle handle, uint64_t flags) {
  ENTER();
  Graph* graph = lookup(graphs, handle);
  if (!graph || flags) return INVALID_VALUE;
  graphs[*instance = new_handle()] = *graph;
  return SUCCESS;
}

// Replays of one graph never overlap, even on different streams.
API cuGraphLaunch(Handle graph_handle, Handle handle) {
  ENTER_STREAM(handle);
  Graph* graph = lookup(graphs, graph_handle);
  if (!graph) return INVALID_VALUE;
  if (stream->capture) return STREAM_CAPTURE_UNSUPPORTED;
  enqueue(handle, awaiting(graph->last_replay));
  for (const Work& work : graph->work) enqueue(handle, work);
  graph->last_replay = end_of(stream);
  return SUCCESS;
}

API cuGraphDestroy(Handle handle) {
  ENTER();
  return graphs.erase(handle) ? SUCCESS : INVALID_VALUE;
}

API cuGraphExecDestroy(Handle handle) { return cuGraphDestroy(handle); }
