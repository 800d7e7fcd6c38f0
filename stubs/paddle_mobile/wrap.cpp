// The classes of paddle_mobile::wrap, whose mangled names and layouts are the real library's.

#include <algorithm>
#include <fstream>
#include <iterator>
#include <memory>
#include <new>
#include <utility>

#include "engine.h"
#include "paddle_mobile.h"

extern "C" {
STUB_DEFINE(stub, nullptr, nullptr)
}

namespace paddle_mobile::wrap {

enum DeviceTypeEnum { kCPU = 0, kGPU_CL = 1 };

class DDim {
  public:
    int size();
    int64_t &operator[](int place);
    int64_t operator[](int place) const;

    std::vector<int64_t> dims;
};

class Tensor {
  public:
    Tensor(float *data, DDim dims);
    float *data() const;
    DDim dims() const;

  private:
    float *data_;
    DDim dims_;
};

class Net {
  public:
    explicit Net(DeviceTypeEnum device);
    ~Net();
    void SetThreadNum(int count);
    void SetCLPath(std::string path);
    bool Load(const std::string &folder, bool optimize, bool quantification, int batch_size,
              bool lod_mode);
    bool Load(const std::string &program, const std::string &params, bool optimize,
              bool quantification, int batch_size, bool lod_mode);
    bool LoadCombinedMemory(size_t program_size, const uint8_t *program, size_t params_size,
                            uint8_t *params, bool optimize, bool quantification, int batch_size,
                            bool lod_mode);
    std::vector<float> Predict(const std::vector<float> &input, const std::vector<int64_t> &dims);
    bool Predict();
    bool Predict(const Tensor &input);
    void Feed(const std::string &name, const Tensor &input);
    std::shared_ptr<Tensor> Fetch(const std::string &name);

  private:
    void *engine_ = nullptr;  // stays null for OpenCL in a build without it
    DeviceTypeEnum device_;
};

int DDim::size() { return static_cast<int>(dims.size()); }
int64_t &DDim::operator[](int place) { return dims.at(place); }
int64_t DDim::operator[](int place) const { return dims.at(place); }
DDim make_ddim(const std::vector<int64_t> &dims) { return {dims}; }

Tensor::Tensor(float *data, DDim dims) : data_(data), dims_(std::move(dims)) {}
float *Tensor::data() const { return data_; }
DDim Tensor::dims() const { return dims_; }

namespace {

const stub_kind_t NET = {"net", STUB_BORROWED, false, nullptr};

#define FLAGS " optimize=%d quantification=%d batch_size=%d lod_mode=%d"

// An injected status is one of the shim's, and the stub fails in the way that gives it.
void throw_for(int status) {
    if (status == PM_OUT_OF_MEMORY) throw std::bad_alloc();
    if (status && status != PM_FAILED) throw fluid::Thrown("an injected failure");
}

// Runs `body` on a live net's engine. Where the real library would crash, this returns false.
template <typename Body>
bool on_engine(stub_call_t &call, const Net *net, Body body) {
    throw_for(call.status);
    const stub_object_t *object = stub_get(&call, &NET, reinterpret_cast<uintptr_t>(net));
    bool succeeded = false;
    try {
        if (!call.status && object && object->user)
            succeeded = body(*static_cast<Engine *>(object->user));
    } catch (const fluid::Corruption &corruption) {
        stub_violation(&call, corruption.kind, "%s", corruption.text.c_str());
    } catch (...) {
        call.status = PM_EXCEPTION;
        throw;
    }
    if (!succeeded) call.status = PM_FAILED;
    return succeeded;
}

// For a function that returns nothing, throwing is the only way to fail.
void throw_if_failing(const stub_call_t &call) {
    throw_for(call.status == PM_FAILED ? PM_EXCEPTION : call.status);
}

std::string read_file(const std::string &path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) throw fluid::Thrown("can't open file: " + path);
    std::string bytes(std::istreambuf_iterator<char>(file), {});
    if (bytes.empty()) throw fluid::Thrown(path + " should not be empty");
    return bytes;
}

// Counts the predictions in progress, from before their delay until they return.
class Prediction {
  public:
    explicit Prediction(void *engine) : engine_(static_cast<Engine *>(engine)) {
        if (!engine_) return;
        shares_ = engine_->uses_shared_buffer;
        if (shares_ && sharers_++)
            race_ = "shares its scratch buffer with another net's prediction";
        if (engine_->predictions++) race_ = "overlaps another prediction of the same net";
    }
    ~Prediction() {
        if (shares_) --sharers_;
        if (engine_) --engine_->predictions;
    }
    Prediction(const Prediction &) = delete;

    // The library is fed before it predicts, so an injected failure leaves that done.
    bool run(stub_call_t &call, const Net *net, const View *input) const {
        if (race_) stub_violation(&call, "race", "%s", race_);
        const int injected = std::exchange(call.status, 0);
        return on_engine(call, net, [&](Engine &engine) {
            if (input) engine.feed(&call, "feed", *input);
            throw_for(injected);
            return !injected && engine.predict(&call);
        });
    }

  private:
    static inline std::atomic<int> sharers_{0};
    Engine *engine_;
    bool shares_ = false;
    const char *race_ = nullptr;
};

}  // namespace

Net::Net(DeviceTypeEnum device) : device_(device) {
    STUB_CALL_AS(&stub, call, "Net", "net=%p device=%d", static_cast<void *>(this), device_);
    throw_if_failing(call);
    stub_object_t *object = stub_borrow(&call, &NET, 0, this, sizeof *this);
    if (!object) throw std::bad_alloc();
    if (device == kCPU || stub_option(&stub, "opencl", 0))
        object->user = engine_ = new Engine(device == kCPU);
}

Net::~Net() {
    STUB_CALL_AS(&stub, call, "~Net", "net=%p", static_cast<void *>(this));
    stub_object_t *object = stub_get_to_free(&call, &NET, reinterpret_cast<uintptr_t>(this));
    if (!object) return;
    auto *engine = static_cast<Engine *>(engine_);
    if (engine && engine->predictions) {
        stub_violation(&call, "use after free", "frees a net in the middle of a prediction");
    } else if (engine) {
        engine->release(&call);
        delete engine;
    }
    stub_free(&call, object);
}

void Net::SetThreadNum(int count) {
    STUB_CALL(&stub, call, "count=%d", count);
    throw_if_failing(call);
    stub_get(&call, &NET, reinterpret_cast<uintptr_t>(this));
}

void Net::SetCLPath(std::string path) {
    STUB_CALL(&stub, call, "path=%s", path.c_str());
    throw_if_failing(call);
    stub_get(&call, &NET, reinterpret_cast<uintptr_t>(this));
}

bool Net::Load(const std::string &folder, bool optimize, bool quantification, int batch_size,
               bool lod_mode) {
    STUB_CALL(&stub, call, "form=folder" FLAGS, optimize, quantification, batch_size, lod_mode);
    return on_engine(call, this, [&](Engine &engine) {
        auto read = [&](const std::string &name) { return read_file(folder + "/" + name); };
        engine.load(&call, read("__model__"), read, false, {quantification, batch_size, lod_mode});
        return true;
    });
}

bool Net::Load(const std::string &program, const std::string &params, bool optimize,
               bool quantification, int batch_size, bool lod_mode) {
    STUB_CALL(&stub, call, "form=files" FLAGS, optimize, quantification, batch_size, lod_mode);
    return on_engine(call, this, [&](Engine &engine) {
        auto read = [&](const std::string &) { return read_file(params); };
        engine.load(&call, read_file(program), read, true, {quantification, batch_size, lod_mode});
        return true;
    });
}

bool Net::LoadCombinedMemory(size_t program_size, const uint8_t *program, size_t params_size,
                             uint8_t *params, bool optimize, bool quantification, int batch_size,
                             bool lod_mode) {
    STUB_CALL(&stub, call, "form=memory" FLAGS, optimize, quantification, batch_size, lod_mode);
    return on_engine(call, this, [&](Engine &engine) {
        auto read = [&](const std::string &) {
            return params && params_size ? std::string(params, params + params_size)
                                         : read_file("");
        };
        engine.load(&call, {reinterpret_cast<const char *>(program), program_size}, read, true,
                    {quantification, batch_size, lod_mode});
        return true;
    });
}

void Net::Feed(const std::string &name, const Tensor &input) {
    STUB_CALL(&stub, call, "name=%s data=%p", name.c_str(), static_cast<void *>(input.data()));
    throw_if_failing(call);
    on_engine(call, this, [&](Engine &engine) {
        engine.feed(&call, name, {input.data(), input.dims().dims});
        return true;
    });
}

bool Net::Predict() {
    const Prediction prediction(engine_);
    STUB_CALL(&stub, call, "form=fed");
    return prediction.run(call, this, nullptr);
}

bool Net::Predict(const Tensor &input) {
    const Prediction prediction(engine_);
    STUB_CALL(&stub, call, "form=tensor data=%p", static_cast<void *>(input.data()));
    const View view{input.data(), input.dims().dims};
    return prediction.run(call, this, &view);
}

std::vector<float> Net::Predict(const std::vector<float> &input, const std::vector<int64_t> &dims) {
    const Prediction prediction(engine_);
    STUB_CALL(&stub, call, "form=vector");
    std::vector<float> result;
    const int injected = std::exchange(call.status, 0);
    View view;
    const bool copied = on_engine(call, this, [&](Engine &engine) {
        if (fluid::count(dims) != static_cast<int64_t>(input.size()))
            throw fluid::Thrown("the vector's length is not the tensor's");
        engine.own_input = input;
        view = {engine.own_input.data(), dims};
        return true;
    });
    if (copied) call.status = injected;
    if (!copied || !prediction.run(call, this, &view)) return result;
    on_engine(call, this, [&](Engine &engine) {
        const View output = engine.fetch(&call, "fetch");
        result.assign(output.data, output.data + fluid::count(output.dims));
        return true;
    });
    return result;
}

std::shared_ptr<Tensor> Net::Fetch(const std::string &name) {
    STUB_CALL(&stub, call, "name=%s", name.c_str());
    std::shared_ptr<Tensor> result;
    on_engine(call, this, [&](Engine &engine) {
        View output = engine.fetch(&call, name);
        result = std::make_shared<Tensor>(output.data, DDim{std::move(output.dims)});
        return true;
    });
    return result;
}

}  // namespace paddle_mobile::wrap
