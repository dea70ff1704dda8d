module $name #(
    parameter DEPTH = 2,
    parameter WIDTH = 1,
    parameter ADDRESS = 1,
    parameter FILE = ""
) (
    input wire clk,
    input wire enable,
    input wire [ADDRESS-1:0] address,
    output reg [WIDTH-1:0] data
);
  (* $attributes *)
  reg [WIDTH-1:0] words[0:DEPTH-1];
  initial if (FILE != "") $readmemh(FILE, words);
  always @(posedge clk) if (enable) data <= words[address];
endmodule

module $name #(
    parameter DEPTH = 2,
    parameter WIDTH = 1,
    parameter ADDRESS = 1
) (
    input wire clk,
    input wire write,
    input wire [ADDRESS-1:0] write_address,
    input wire [WIDTH-1:0] write_data,
    input wire enable,
    input wire [ADDRESS-1:0] address,
    output reg [WIDTH-1:0] data
);
  // A word that is read in the cycle of its write is never used.
  (* $attributes *)
  reg [WIDTH-1:0] words[0:DEPTH-1];
  always @(posedge clk) begin
    if (write) words[write_address] <= write_data;
    if (enable) data <= words[address];
  end
endmodule

module $name #(
    parameter DEPTH = 2,
    parameter WIDTH = 1,
    parameter ADDRESS = 1
) (
    input wire clk,
    input wire write,
    input wire [ADDRESS-1:0] write_address,
    input wire [WIDTH-1:0] write_data,
    input wire enable,
    input wire [ADDRESS-1:0] address,
    output reg [WIDTH-1:0] data
);
  // It has one port: nothing reads it while it is written.
  (* $attributes *)
  reg [WIDTH-1:0] words[0:DEPTH-1];
  wire [ADDRESS-1:0] place = write ? write_address : address;
  always @(posedge clk)
    if (write || enable) begin
      if (write) words[place] <= write_data;
      else data <= words[place];
    end
endmodule
