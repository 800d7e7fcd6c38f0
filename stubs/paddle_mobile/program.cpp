// Reads programs and parameter records. A stub may link to nothing, so it has no protobuf library.

#include "program.h"

#include <algorithm>
#include <cstring>

namespace fluid {
namespace {

constexpr int LOD_TENSOR = 7, LAST_ATTRIBUTE_TYPE = 11;

[[noreturn]] void malformed() { throw Thrown("program is null"); }

uint64_t varint(std::string_view &bytes) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
        const auto byte = static_cast<uint8_t>(bytes.front());
        bytes.remove_prefix(1);
        value |= static_cast<uint64_t>(byte & 0x7f) << shift;
        if (byte < 0x80) return value;
    }
    malformed();
}

struct Field {
    uint64_t number;
    bool is_varint;
    int64_t value;
    std::string_view bytes;

    void append_to(Dims &values) const {
        if (is_varint) values.push_back(value);
        for (auto packed = bytes; !packed.empty();)
            values.push_back(static_cast<int64_t>(varint(packed)));
    }
};

std::vector<Field> fields(std::string_view bytes) {
    std::vector<Field> found;
    while (!bytes.empty()) {
        const uint64_t tag = varint(bytes), wire = tag & 7;
        Field field{tag >> 3, wire == 0, 0, {}};
        if (field.is_varint) {
            field.value = static_cast<int64_t>(varint(bytes));
        } else {
            const uint64_t size = wire == 2 ? varint(bytes) : wire == 1 ? 8 : wire == 5 ? 4 : ~0ull;
            if (size > bytes.size()) malformed();
            field.bytes = bytes.substr(0, size);
            bytes.remove_prefix(size);
        }
        found.push_back(field);
    }
    return found;
}

// A field that appears again replaces its earlier value.
Field last(std::string_view message, uint64_t number) {
    Field found{};
    for (const Field &field : fields(message))
        if (field.number == number) found = field;
    return found;
}

void read_variable(std::string_view message, Program &program) {
    const std::string_view type = last(message, 2).bytes;
    Variable &variable = program.variables[std::string(last(message, 1).bytes)];
    if (last(type, 1).value != LOD_TENSOR) return;
    variable.is_parameter = last(message, 3).value != 0;
    for (const Field &field : fields(last(last(type, 3).bytes, 1).bytes)) {
        if (field.number == 1) variable.data_type = static_cast<int>(field.value);
        if (field.number == 2) field.append_to(variable.dims);
    }
}

void read_slot(std::string_view message, std::map<std::string, Names> &slots) {
    Names &names = slots[std::string(last(message, 1).bytes)];
    for (const Field &field : fields(message))
        if (field.number == 2) names.emplace_back(field.bytes);
}

void read_attribute(std::string_view message, Operator &op) {
    const int64_t type = last(message, 2).value;
    if (type < 0 || type > LAST_ATTRIBUTE_TYPE) throw Thrown("attr type not support");
    const std::string name(last(message, 1).bytes);
    Dims &values = op.numbers[name];
    std::vector<float> &floats = op.floats[name];
    if (type == 0 || type == 6) values = {last(message, type == 0 ? 3 : 10).value};
    for (const Field &field : fields(message)) {
        if (type == 3 && field.number == 6) field.append_to(values);
        if (type != 4 || field.number != 7) continue;
        for (size_t at = 0; at + sizeof(float) <= field.bytes.size(); at += sizeof(float))
            std::memcpy(&floats.emplace_back(), &field.bytes[at], sizeof(float));
    }
    for (int64_t &value : values) value = static_cast<int32_t>(value);
}

Operator read_operator(std::string_view message) {
    Operator op;
    for (const Field &field : fields(message)) {
        if (field.number == 1) read_slot(field.bytes, op.inputs);
        if (field.number == 2) read_slot(field.bytes, op.outputs);
        if (field.number == 3) op.type = field.bytes;
        if (field.number == 4) read_attribute(field.bytes, op);
    }
    return op;
}

Names by_column(const Program &program, const std::string &type, const std::string &slot) {
    std::map<int64_t, std::string> columns;
    for (const Operator &op : program.operators)
        if (op.type == type) columns[op.number("col")] = op.slot(slot)[0];
    Names names;
    for (const auto &column : columns) names.push_back(column.second);
    return names;
}

}  // namespace

const Names &Operator::slot(const std::string &name) const {
    for (const auto *slots : {&inputs, &outputs}) {
        const auto found = slots->find(name);
        if (found == slots->end()) continue;
        if (found->second.empty()) throw Corruption{"crash", "follows the empty slot " + name};
        return found->second;
    }
    throw Thrown(name + " is not contained in var_map");
}

int64_t Operator::number(const std::string &name, size_t place) const {
    const auto found = numbers.find(name);
    if (found == numbers.end()) throw Thrown("the attribute " + name + " is missing");
    if (place >= found->second.size())
        throw Corruption{"overrun", "reads past the attribute " + name + " of " + type};
    return found->second[place];
}

const std::vector<float> &Operator::list(const std::string &name) const {
    const auto found = floats.find(name);
    if (found == floats.end()) throw Thrown("the attribute " + name + " is missing");
    return found->second;
}

bool Program::has_boxes(const std::string &name) const {
    return std::any_of(operators.begin(), operators.end(), [&](const Operator &op) {
        return op.type == "multiclass_nms" && op.slot("Out")[0] == name;
    });
}

const Variable &Program::variable(const std::string &name) const {
    const auto found = variables.find(name);
    if (found == variables.end()) throw Corruption{"crash", "follows the undeclared " + name};
    return found->second;
}

Program parse(std::string_view bytes) {
    const std::vector<Field> top = fields(bytes);
    const auto block = std::find_if(top.begin(), top.end(), [](auto &f) { return f.number == 1; });
    if (block == top.end()) throw Corruption{"crash", "follows the first block of an empty model"};
    Program program;
    for (const Field &field : fields(block->bytes)) {
        if (field.number == 3) read_variable(field.bytes, program);
        if (field.number == 4) program.operators.push_back(read_operator(field.bytes));
    }
    program.feeds = by_column(program, "feed", "Out");
    program.fetches = by_column(program, "fetch", "X");
    return program;
}

void skip_record(std::string_view &bytes, const std::string &name, const Variable &parameter,
                 bool quantised) {
    auto take = [&](uint64_t size) {
        if (size > bytes.size())
            throw Corruption{"overrun", "reads past the end of the parameters, in " + name};
        uint64_t value = 0;
        std::memcpy(&value, bytes.data(), std::min<uint64_t>(size, sizeof value));
        bytes.remove_prefix(size);
        return value;
    };
    take(4);
    for (uint64_t levels = take(8); levels; --levels) take(take(8));
    take(4);
    take(take(4));
    const auto size = static_cast<uint64_t>(count(parameter.dims));
    take(quantised && parameter.data_type == FLOAT32 ? 8 + size : 4 * size);
}

int64_t count(const Dims &dims, size_t from, size_t to) {
    int64_t product = 1;
    for (size_t axis = from; axis < std::min(to, dims.size()); ++axis) {
        if (__builtin_mul_overflow(product, dims[axis], &product) || product > INT32_MAX ||
            product < -INT32_MAX)
            throw Corruption{"overrun", "overflows an int with the size of " + show(dims)};
    }
    return product;
}

std::string show(const Dims &dims) {
    std::string text;
    for (int64_t size : dims) text += (text.empty() ? "" : ",") + std::to_string(size);
    return "[" + text + "]";
}

}  // namespace fluid
