// What one Net of the stub holds and does. Its functions run under the core's lock.
#ifndef FDHW_STUB_PADDLE_MOBILE_ENGINE_H
#define FDHW_STUB_PADDLE_MOBILE_ENGINE_H

#include <atomic>
#include <functional>
#include <optional>

#include "core/core.h"
#include "program.h"

#pragma GCC visibility push(hidden)

struct View {
    float *data = nullptr;
    fluid::Dims dims;
};

struct LoadFlags {
    bool quantification;
    int batch_size;
    bool lod_mode;
};

class Engine {
  public:
    explicit Engine(bool on_cpu) : on_cpu_(on_cpu) {}

    // Gives a parameter's file, or the combined parameters if the name is empty.
    using Reader = std::function<std::string(const std::string &name)>;

    void load(stub_call_t *call, std::string_view program, const Reader &read, bool combined,
              LoadFlags flags);
    void feed(stub_call_t *call, const std::string &name, const View &input);
    bool predict(stub_call_t *call);
    View fetch(stub_call_t *call, const std::string &name);
    void release(stub_call_t *call);

    const fluid::Program &program() const;

    // Read before the lock is taken, so that calls which wait in a delay are seen to overlap.
    std::atomic<bool> uses_shared_buffer{false};
    std::atomic<int> predictions{0};

    std::vector<float> own_input;  // the one form of Predict that copies keeps its input here

  private:
    void plan(stub_call_t *call);
    bool compute(stub_call_t *call);

    const bool on_cpu_;
    bool loaded_ = false;
    fluid::Program program_;
    std::string program_bytes_, params_;
    LoadFlags flags_{};
    stub_object_t *weights_ = nullptr;
    std::vector<View> inputs_;
    std::vector<stub_object_t *> buffers_;
    std::vector<View> outputs_;
    std::vector<std::optional<int64_t>> rows_;  // for boxes: how many the last prediction found
    std::vector<fluid::Dims> planned_;  // the input shapes that `outputs_` follow from
    bool sees_new_shape_ = true;
};

#pragma GCC visibility pop

#endif
