// An SDR SDRAM of 4 banks, 8,192 rows and 512 columns of 16 bits, for bursts of one word.
// It stops the simulation at a command that breaks the order or the timing of Micron's MT48LC16M16A2-75.
module hwexport_sdram #(
    parameter real MHZ = 50,
    parameter POWER_UP_NS = 100000,
    parameter BYTES = 2,  // only so many are modelled, from address 0 on
    parameter IMAGE = "",
    parameter PRELOADED = 0  // so many bytes start as those of IMAGE, and the others as noise
) (
    input wire sdram_clk, sdram_cke, sdram_cs_n, sdram_ras_n, sdram_cas_n, sdram_we_n,
    input wire [1:0] sdram_ba, sdram_dm,
    input wire [12:0] sdram_a,
    inout wire [15:0] sdram_dq
);
  function automatic longint cycles(input real ns);
    return longint'($ceil(ns * MHZ / 1000));
  endfunction
  localparam longint POWER_UP = cycles(POWER_UP_NS), RCD = cycles(20), RP = cycles(20), RAS = cycles(44);
  localparam longint RC = cycles(66), RFC = cycles(66), RRD = cycles(15), WR = cycles(15), MRD = 2;
  // Every row needs a refresh in 64 ms, which is one in 7.8 us on average.
  localparam longint REFRESH = cycles(7812.5), POSTPONED = 8;
  localparam [2:0] MODE = 0, AUTO_REFRESH = 1, PRECHARGE = 2, ACTIVATE = 3, WRITE = 4, READ = 5, NOP = 7;

  reg [7:0] cells[0:BYTES-1];
  reg [12:0] rows[0:3];
  reg [3:0] is_open = 4'hf;  // unknown, until all banks are precharged
  longint opened[0:3], may_close[0:3], closed[0:3];
  longint now = 0, busy_until = POWER_UP, last_opened = 0, refreshes = 0, refresh_due = 0;
  reg [2:0] latency = 0, reading = 0;
  reg [15:0] fetched[0:2];
  integer file;

  initial begin
    for (int bank = 0; bank < 4; bank++) {opened[bank], may_close[bank], closed[bank]} = 0;
    file = $fopen(IMAGE, "rb");
    if (PRELOADED > 0) void'($fread(cells, file, 0, PRELOADED));
  end

  task automatic require(input condition, input string rule);
    if (!condition) $fatal(1, "The SDRAM got %s in cycle %0d.", rule, now);
  endtask

  wire [2:0] command = sdram_cke && !sdram_cs_n ? {sdram_ras_n, sdram_cas_n, sdram_we_n} : NOP;
  wire [24:0] address = {rows[sdram_ba], sdram_ba, sdram_a[8:0], 1'b0};
  assign sdram_dq = latency != 0 && reading[latency-1] ? fetched[latency-1] : 16'bz;

  always @(posedge sdram_clk) begin
    now <= now + 1;
    reading <= {reading[1:0], command == READ};
    {fetched[2], fetched[1]} <= {fetched[1], fetched[0]};
    if (latency != 0 && now >= refresh_due + POSTPONED * REFRESH) require(0, "too few refreshes");
    if (command != NOP && now < busy_until) require(0, "a command while it was busy or powering up");
    case (command)
      MODE, AUTO_REFRESH: begin
        require(is_open == 0, "a refresh or a mode while a row was open");
        for (int bank = 0; bank < 4; bank++) require(now >= closed[bank], "a refresh or a mode within tRP");
        busy_until <= now + (command == MODE ? MRD : RFC);
        if (command == AUTO_REFRESH) refreshes <= refreshes + 1;
        refresh_due <= command == MODE ? now + REFRESH : refresh_due + REFRESH;
        if (command == MODE) begin
          require(refreshes >= 2, "its mode before two refreshes");
          require(sdram_a == 'h20 && MHZ <= 100 || sdram_a == 'h30, "an unsuitable mode");
          latency <= sdram_a[6:4];
        end
      end
      PRECHARGE:
      for (int bank = 0; bank < 4; bank++)
      if ((sdram_a[10] || sdram_ba == bank[1:0]) && is_open[bank]) begin
        require(now >= may_close[bank], "a precharge within tRAS or tWR");
        is_open[bank] <= 0;
        closed[bank] = now + RP;
      end
      ACTIVATE: begin
        require(latency != 0 && !is_open[sdram_ba], "an activation of an open bank, or before its mode");
        require(now >= closed[sdram_ba] && now >= opened[sdram_ba] + RC, "an activation within tRP or tRC");
        require(now >= last_opened + RRD, "an activation within tRRD");
        is_open[sdram_ba] <= 1;
        rows[sdram_ba] <= sdram_a;
        last_opened <= now;
        opened[sdram_ba] = now;
        may_close[sdram_ba] = now + RAS;
      end
      READ, WRITE: begin
        if (!is_open[sdram_ba] || now < opened[sdram_ba] + RCD) require(0, "an access to a row that was not open");
        if (address >= BYTES) require(0, "an access outside the core's region");
        if (command == READ) fetched[0] <= {cells[address+1], cells[address]};
        else begin
          if (reading << 3 - latency != 3'd0) require(0, "a write while it drove the data pins");
          if (!sdram_dm[0]) cells[address] <= sdram_dq[7:0];
          if (!sdram_dm[1]) cells[address+1] <= sdram_dq[15:8];
        end
        if (may_close[sdram_ba] < now + (command == WRITE ? WR : 1))
          may_close[sdram_ba] = now + (command == WRITE ? WR : 1);
        if (sdram_a[10]) begin  // auto precharge
          is_open[sdram_ba] <= 0;
          closed[sdram_ba] = may_close[sdram_ba] + RP;
        end
      end
      default: ;
    endcase
  end
endmodule

// The ECP5's cells at the pins, as far as LiteDRAM uses them.
module OFS1P3BX (input wire D, SP, SCLK, PD, output reg Q = 1);
  always @(posedge SCLK) Q <= D;
endmodule

module IFS1P3BX (input wire D, SP, SCLK, PD, output reg Q = 1);
  always @(posedge SCLK) Q <= D;
endmodule

module ODDRX1F (input wire D0, D1, SCLK, output wire Q);
  assign Q = SCLK ? D0 : D1;
endmodule

module TRELLIS_IO #(parameter DIR = "BIDIR") (inout wire B, input wire I, T, output wire O);
  assign B = T ? 1'bz : I;
  assign O = B;
endmodule
