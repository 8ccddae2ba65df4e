require "json"
require "erb"
require "logger"
require "active_record"
require "delayed_job_active_record"

ActiveRecord::Base.establish_connection(adapter: "postgresql", database: ENV["PGDATABASE"])
ActiveRecord::Migration.verbose = false
Delayed::Worker.destroy_failed_jobs = false

module Billing
  Charge = Struct.new(:does, :max_attempts, :secret) do
    def perform
      Process.kill(:KILL, Process.pid) if does == "die"
      raise does unless does == "succeed" || ENV["FIXED"]
    end
  end

  class Report
    def self.build(_secret) = nil
  end
end

def migration_version = "[6.1]"

def migrate
  template = $LOAD_PATH.map { |path| "#{path}/generators/delayed_job/templates/migration.rb" }.find { File.exist?(_1) }
  eval(ERB.new(File.read(template)).result, TOPLEVEL_BINDING)
  CreateDelayedJobs.migrate(:up)
end

def add(queue, count, does, attempts = 25)
  count.times { Delayed::Job.enqueue(Billing::Charge.new(does, attempts, "hunter2"), queue: queue) }
end

def add_method(queue) = Billing::Report.delay(queue: queue).build("hunter2")

def work(queue, count) = Delayed::Worker.new(queues: [queue], quiet: true).work_off(count)

JSON.parse(ARGV[1]).each { |step| send(*step) }
